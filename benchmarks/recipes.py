"""The per-op table and the totals of each built-in recipe. Every time is an estimate.

python -m benchmarks.recipes [RECIPE ...] [--target NAME] [--precision MODE] [--rows N]
"""

import click

import edgeexport
from edgeexport.recipe_file import builtin_recipes
from edgeexport.report.terminal import op_table

HEADER = (
    "| Recipe | Target | Precision | GMACs | Estimated ms | Estimated FPS | int16 MACs | Host ops a frame |\n"
    "|---|---|---|--:|--:|--:|--:|--:|"
)


@click.command(help=__doc__)
@click.argument("recipes", nargs=-1)
@click.option("--target", help="By default each recipe's own.")
@click.option("--precision", default="grid16", show_default=True)
@click.option("--rows", default=30, show_default=True, help="The slowest ops to list; 0 lists all.")
def main(recipes: tuple[str, ...], target: str | None, precision: str, rows: int) -> None:
    totals = [HEADER]
    for name in recipes or builtin_recipes():
        try:
            report = edgeexport.benchmark(name, target=target, precision=precision)
        except edgeexport.UserError as error:
            raise click.ClickException(f"{name}: {error}") from None
        click.echo(op_table(report, rows or None) + "\n")
        cost = report.estimate
        totals.append(
            f"| {name} | {cost.target} | {precision} | {cost.macs / 1e9:.1f} | {cost.latency_ms:.2f} "
            f"| {cost.fps:.1f} | {cost.int16_share:.1%} | {sum(not op.rig for op in cost.host_ops)} |"
        )
    click.echo("\n".join(totals))


if __name__ == "__main__":
    main()
