"""The other end of LiveFabric.spawn. It is run by its path, so the process imports only what the function needs."""

import inspect
import pickle
import sys


def main() -> None:
    import cloudpickle

    sys.path[:] = pickle.load(sys.stdin.buffer)
    function, args = pickle.load(sys.stdin.buffer)
    result = function(*args)
    if inspect.iscoroutine(result):
        import asyncio

        result = asyncio.run(result)
    with open(int(sys.argv[1]), "wb") as outcome:
        cloudpickle.dump(result, outcome)


if __name__ == "__main__":
    main()
