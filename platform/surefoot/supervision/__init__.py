"""One job's supervisor: membership, deadlines and commits, free of Ray and torch."""
