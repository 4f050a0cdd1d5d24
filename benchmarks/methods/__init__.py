"""Benchmarks of scaling, slow links and stragglers, on workers that are plain processes."""
