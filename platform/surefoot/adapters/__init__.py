"""`kind: trainer`: a framework's own loop, on the training library.

Every worker runs that loop as one process would. Only the forward and backward passes are shared
out. What each micro-batch did besides is then repeated on all workers, in order.
"""
