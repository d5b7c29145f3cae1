# Dask's profiler and its watch on the event loop wake each of its processes 150 times a second.
distributed:
  worker: {profile: {enabled: false}}
  admin: {tick: {interval: 1s}}
