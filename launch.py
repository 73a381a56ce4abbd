"""`python launch.py COMMAND` is `jaxenc COMMAND`, from a checkout."""

from jaxenc.cli.main import run

if __name__ == "__main__":
    run()
