import gc

# pytest and the ranks import this first. By default a collection starts after every 700 new objects, while the imports
# make millions and one small step many thousands.
gc.set_threshold(50_000)
