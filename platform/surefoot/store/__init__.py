"""The SQL store that the API and the controller share.

Every function takes a connection from `Database.read()` or `Database.write()`, so that a caller
can put several changes into one transaction.
"""
