"""Draws the README's figure from real runs: `timeline_figure.py RUN RUN > docs/timeline.svg`."""

import sys

from rankshift.report import charts
from rankshift.report.activity import Activity
from rankshift.storage.run_folder import RunFolder

ROW = 112


def placed(params: str, y: int, height: int) -> str:
    position = f'y="{y}" height="{height}" preserveAspectRatio="xMinYMin meet"'
    return params.replace("<svg ", f"<svg {position} ", 1)


def main(paths: list[str]) -> None:
    folders = [RunFolder.existing(path) for path in paths]
    activities = [Activity(folder.read_spans(), moments=600) for folder in folders]
    axis_s = max(activity.wall_seconds for activity in activities)
    parts = ['<rect width="100%" height="100%" fill="#fff"/>', placed(charts.legend(), 4, 18)]
    for row, (folder, activity) in enumerate(zip(folders, activities, strict=True)):
        policy = folder.read_manifest()["config"]["ranks"]["policy"]
        busy = folder.read_summary()["busy_fraction"]
        title = f"{policy}: {activity.wall_seconds:.1f} s, {busy:.0%} busy"
        parts.append(charts.text(56, 42 + row * ROW, title, "start"))
        parts.append(placed(charts.timeline(activity, axis_s), 42 + row * ROW, ROW))
    print(charts.svg("Timelines", 26 + ROW * len(folders), parts))


if __name__ == "__main__":
    main(sys.argv[1:])
