import click


@click.command()
def triage() -> None:
    """Turn findings into issues."""
