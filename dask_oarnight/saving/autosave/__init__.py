"""``autosave``: any Dask graph goes on where the last attempt stopped.

In the scheduler, the ``Planner`` turns each graph's saved tasks into loads, and the ``Ledger`` journals each task
that ends. In a worker, the ``TaskSaver`` watches a task and stores its value. Nothing here talks to a cluster.
"""
