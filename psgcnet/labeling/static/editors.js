// The two things that a Viewport edits: the objects' size, and a window's points.

import { getDistance } from "./viewport.js";

const COLORS = ["#ff3d71", "#00e5ff", "#ffea00", "#76ff03", "#d500f9", "#ff9100", "#448aff"];
const POINT_RADIUS = 5, MOUSE_RADIUS = 9, TOUCH_RADIUS = 14; // screen pixels

export function getClassColor(index) {
  return COLORS[index] ?? `hsl(${index * 137} 100% 70%)`;
}

export class SizeEditor {
  center = null;
  size = null;

  constructor(viewport, image, onChange) {
    Object.assign(this, { viewport, image, onChange });
  }

  draw(context) {
    context.drawImage(this.image, 0, 0);
    if (!this.center || !this.size) return;
    context.arc(...this.center, this.size / 2, 0, 2 * Math.PI);
    context.lineWidth = 2 / this.viewport.scale;
    context.strokeStyle = COLORS[0];
    context.stroke();
  }

  onClick(point) {
    this.center = point;
  }

  startDrag(start) {
    const { center, size } = this;
    return {
      move: (point) => {
        this.center = point.map((value, axis) => (value + start[axis]) / 2);
        this.size = getDistance(start, point);
      },
      end: () => this.onChange(this.size),
      cancel: () => Object.assign(this, { center, size }),
    };
  }
}

// A point is [x, y, class name]. `points` is replaced and never mutated, so undo keeps references.
export class PointEditor {
  isHidden = false;
  isLocked = false;
  #history = [];

  // `classes` has `names` and `selected`.
  constructor(viewport, image, window, classes, onChange) {
    Object.assign(this, { viewport, image, window, classes, onChange, points: window.points });
  }

  get canUndo() {
    return this.#history.length > 0;
  }

  draw(context) {
    const [left, top, right, bottom] = this.window.view_box;
    const pixel = 1 / this.viewport.scale;
    context.imageSmoothingQuality = "high";
    context.drawImage(this.image, left, top, right - left, bottom - top);
    context.rect(left, top, right - left, bottom - top);
    context.rect(0, 0, ...this.window.size);
    context.fillStyle = "#0008";
    context.fill("evenodd");
    context.lineWidth = 1.5 * pixel;
    context.strokeStyle = "white";
    context.strokeRect(0, 0, ...this.window.size);
    if (this.isHidden) return;
    context.strokeStyle = "black";
    for (const [x, y, name] of this.points) {
      context.beginPath();
      context.arc(x, y, POINT_RADIUS * pixel, 0, 2 * Math.PI);
      context.fillStyle = getClassColor(this.classes.names.indexOf(name));
      context.fill();
      context.stroke();
    }
  }

  onClick(point, event) {
    if (this.isHidden) return;
    const index = this.#findPoint(point, event);
    const name = this.classes.selected;
    if (index >= 0 && event.shiftKey) {
      this.replace(this.points.with(index, this.points[index].with(2, name)));
    } else if (index >= 0) {
      this.replace(this.points.toSpliced(index, 1));
    } else if (getDistance(point, this.#clip(point)) === 0) {
      this.replace([...this.points, [...point, name]]);
    }
  }

  startDrag(start, event) {
    const index = this.#findPoint(start, event);
    if (index < 0 || this.isHidden || this.isLocked) return null;
    const original = this.points;
    return {
      move: (point) => {
        this.points = original.with(index, [...this.#clip(point), original[index][2]]);
      },
      end: () => {
        const moved = this.points;
        this.points = original;
        this.replace(moved);
      },
      cancel: () => { this.points = original; },
    };
  }

  replace(points) {
    if (this.isLocked) return;
    this.#history.push(this.points);
    this.points = points;
    this.onChange();
  }

  undo() {
    if (this.isLocked || !this.canUndo) return;
    this.points = this.#history.pop();
    this.onChange();
  }

  #clip(point) {
    return point.map((value, axis) => Math.min(Math.max(value, 0), this.window.size[axis]));
  }

  #findPoint(point, event) {
    let radius = (event.pointerType === "touch" ? TOUCH_RADIUS : MOUSE_RADIUS) / this.viewport.scale;
    let nearest = -1;
    this.points.forEach((other, index) => {
      const distance = getDistance(point, other);
      if (distance < radius) [radius, nearest] = [distance, index];
    });
    return nearest;
  }
}
