"""The child behind `Nvml`: reads the name of a query from each line and answers with a line of JSON."""

import importlib
import json
import sys

import pynvml

from stallwart.util.process import end_with_reader


def _answer(**reply: object) -> None:
    print(json.dumps(reply), flush=True)


def main() -> None:
    end_with_reader(sys.stdout.fileno())
    started = False
    for line in sys.stdin:
        module, function = line.strip().split(".")
        try:
            if not started:
                pynvml.nvmlInit()
                started = True
            _answer(result=getattr(importlib.import_module(f"stallwart.machine.{module}"), function)())
        except pynvml.NVMLError as error:
            _answer(error=str(error), code=error.value, fatal=not started)


if __name__ == "__main__":
    main()
