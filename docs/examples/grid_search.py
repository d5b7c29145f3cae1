"""A grid search for a classifier of handwritten digits, booked for tonight.

python grid_search.py             books 3 nodes for tonight, and exits
python grid_search.py --rehearse  runs now, on this machine
"""

import itertools
import sys

from distributed import Client

from dask_oarnight import OARNightCluster, checkpointed


@checkpointed
def accuracy(c, gamma):
    # Imported here, since the top of the script also runs by day, on the frontend.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    return cross_val_score(SVC(C=c, gamma=gamma), *load_digits(return_X_y=True), cv=3).mean()


if __name__ == "__main__":
    rehearsal = {"backend": "local", "reservation": "now", "wait": True} if "--rehearse" in sys.argv else {}
    grid = list(itertools.product([0.1, 1, 10, 100], [0.0001, 0.0003, 0.001]))

    with OARNightCluster(nodes=3, **rehearsal) as cluster, Client(cluster) as client:
        scores = client.gather([client.submit(accuracy, c, gamma) for c, gamma in grid])

    score, (c, gamma) = max(zip(scores, grid, strict=True))
    print(f"Best: C={c}, gamma={gamma}, accuracy {score:.3f}")
