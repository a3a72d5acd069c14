from tests.llama.conftest import tiny, tiny_reference  # noqa: F401
