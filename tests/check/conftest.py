from tests.support.forked_servers import forked_servers  # noqa: F401
