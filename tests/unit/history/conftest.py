from tests.history.fixtures import ask, machine, two_machines

__all__ = ["ask", "machine", "two_machines"]
