"""Jobs that hang on a child, a queue or a thread of their own. The argument names the function."""

import concurrent.futures
import multiprocessing
import os
import queue
import subprocess
import sys

FORK = multiprocessing.get_context("fork")


def exit_at_once(number):
    if number == 3:
        os._exit(9)


def pool_loses_worker():
    with FORK.Pool(2) as pool:
        list(pool.imap(exit_at_once, range(6)))


def wait_without_reading():
    child = subprocess.Popen([sys.executable, "-c", "print('x' * 10**6)"], stdout=subprocess.PIPE)
    child.wait()


def join_before_get():
    results = FORK.Queue()
    child = FORK.Process(target=results.put, args=(bytes(10**6),))
    child.start()
    child.join()


def fill_queue():
    batches = queue.Queue(2)
    for number in range(3):
        batches.put(number)


def use_parents_executor():
    executor = concurrent.futures.ThreadPoolExecutor(1)
    executor.submit(int).result()

    def fetch():
        executor.submit(int).result()

    child = FORK.Process(target=fetch)
    child.start()
    child.join()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
