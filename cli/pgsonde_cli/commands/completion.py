"""pgsonde completion"""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a completion script for bash, zsh or fish.

    \b
    Examples:
      source <(pgsonde completion bash)
      pgsonde completion fish > ~/.config/fish/completions/pgsonde.fish
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "pgsonde", "_PGSONDE_COMPLETE").source())
