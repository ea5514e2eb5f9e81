from tests.explain.fixtures import explain, knowledge

__all__ = ["explain", "knowledge"]
