"""New processes that start at once: forks of one that has imported the libraries, but not ours."""

import multiprocessing

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch._dynamo", "healpy", "cv2", "astropy.io.fits"])


def exit_codes(function, *argument_lists):
    """Runs one process for each list of arguments, side by side."""
    processes = [_CONTEXT.Process(target=function, args=one) for one in argument_lists]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
