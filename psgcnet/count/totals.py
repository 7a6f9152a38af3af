"""The total of a job's images, in which each place counts once."""

from collections import Counter
from dataclasses import dataclass, field

from psgcnet.count.overlap import PHOTO_OVERLAP_REMEDY
from psgcnet.count.rows import Row


@dataclass
class JobTotal:
    """Accumulates the rows of `count_files`. Video frames are not added."""

    image_count: int = 0
    classes: Counter[str] = field(default_factory=Counter)
    regions: Counter[str] = field(default_factory=Counter)
    repeated_count: float = 0.0  # in the parts of rasters that an earlier one shows
    refusal: str | None = None  # why the rows must not be added

    @property
    def count(self) -> float:
        return self.classes.total()

    def add_row(self, row: Row) -> None:
        if "frame" in row:
            return
        self.image_count += 1
        if "error" in row:
            self.refusal = self.refusal or f"{row['input']} was not counted"
            return
        if "overlaps" in row:
            self.refusal = self.refusal or (
                f"by their GPS positions, photos such as {row['input']} and {row['overlaps']} "
                f"may overlap; {PHOTO_OVERLAP_REMEDY}"
            )
        unique = row.get("unique", row)
        self.classes.update(unique["classes"])
        self.repeated_count += row["count"] - unique["count"]
        for name, region in unique.get("regions", {}).items():
            if "count" in region:
                self.regions.update({name: region["count"]})

    def describe(self) -> list[str]:
        """Return lines of text; none for a single image."""
        if self.image_count < 2:
            return []
        if self.refusal:
            return [f"No total: {self.refusal}"]
        summary = f"Total of {self.image_count:,} images: {self.count:,.1f}"
        if self.repeated_count:
            summary += f", without {self.repeated_count:,.1f} repeated where they overlap"
        parts = list(self.classes.items()) if len(self.classes) > 1 else []
        parts += [(f"in {name}", count) for name, count in self.regions.items()]
        return [summary, *(f"  {name}: {count:,.1f}" for name, count in parts)]
