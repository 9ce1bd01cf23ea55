"""Draws docs/speed.svg from the first table of docs/speed.md. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def rows():
    table = next(block for block in (DOCS / "speed.md").read_text().split("\n\n") if block.startswith("| Job"))
    for line in table.splitlines()[2:]:
        job, *cells = (cell.strip() for cell in line.split("|")[1:6])
        if all(cells) and not job.startswith("inspect"):  # a row without a peer has nothing to compare
            yield job, *(float(cell.split()[0].replace(",", "")) for cell in cells)


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    jobs, our_time, our_memory, peer_time, peer_memory = zip(*rows())
    size = (9, 0.4 * (len(jobs) + 1))
    figure, panels = plt.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    for panel, title, sides in zip(panels, ("Seconds", "Peak MiB"), ((our_time, peer_time), (our_memory, peer_memory))):
        for shift, label, color, numbers in zip((-0.2, 0.2), ("xframe_ckpt", "peer"), ("#1f6fb2", "#b8b8b8"), sides):
            bars = panel.barh([at + shift for at in range(len(jobs))], numbers, 0.4, label=label, color=color)
            panel.bar_label(bars, fmt="{:,g}", padding=2, fontsize=7)
        panel.set(title=title, yticks=range(len(jobs)), yticklabels=jobs, xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
