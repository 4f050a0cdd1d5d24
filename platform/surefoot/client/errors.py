"""What `Client` raises, beside `SpecError` for a bad spec and `TimeoutError` from `wait`."""


class ClientError(Exception):
    pass


class Unreachable(ClientError):
    """No answer came from the server."""


class ApiError(ClientError):
    """The server refused. `problem` is its RFC 9457 document."""

    def __init__(self, status: int, problem: dict[str, object]) -> None:
        super().__init__(status, problem)
        self.status = status
        self.problem = problem

    def __str__(self) -> str:
        return str(self.problem["detail"])
