import time

IMPORTED_AT = time.time()
"""A source file that changed later may differ from the code that this process runs."""
