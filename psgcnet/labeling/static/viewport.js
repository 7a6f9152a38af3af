// A canvas that zooms and pans, and reports gestures in the image's coordinates.

const DRAG_THRESHOLD = 5; // screen pixels
const MIN_ZOOM = 0.5, MAX_ZOOM = 60; // relative to the fitted size

export class Viewport {
  scale = 1; // screen pixels per image pixel
  #offset = [0, 0];
  #fittedScale = 1;
  #box = [0, 0, 1, 1];
  #pointers = new Map();
  #gesture = null;

  // `editor` has draw(context), onClick(point, event), and startDrag(point, event), which returns
  // {move(point), end(), cancel()}, or null to pan.
  constructor(canvas) {
    this.canvas = canvas;
    this.editor = null;
    new ResizeObserver(() => this.fit()).observe(canvas);
    canvas.addEventListener("pointerdown", (event) => this.#onDown(event));
    canvas.addEventListener("pointermove", (event) => this.#onMove(event));
    canvas.addEventListener("pointerup", (event) => this.#onUp(event));
    canvas.addEventListener("pointercancel", (event) => this.#onUp(event));
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      this.zoom(Math.exp(-pixels / 400), getPosition(event));
    });
  }

  show(editor, box) {
    this.editor = editor;
    this.#box = box;
    this.#gesture = null;
    this.fit();
  }

  fit() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const [left, top, right, bottom] = this.#box;
    this.canvas.width = width * devicePixelRatio;
    this.canvas.height = height * devicePixelRatio;
    this.scale = this.#fittedScale = Math.min(width / (right - left), height / (bottom - top));
    this.#offset = [
      (width - this.scale * (left + right)) / 2,
      (height - this.scale * (top + bottom)) / 2,
    ];
    this.draw();
  }

  zoom(factor, center = [this.canvas.clientWidth / 2, this.canvas.clientHeight / 2]) {
    const anchor = this.#toImage(center);
    const zoom = (this.scale * factor) / this.#fittedScale;
    this.scale = this.#fittedScale * Math.min(Math.max(zoom, MIN_ZOOM), MAX_ZOOM);
    this.#offset = center.map((value, axis) => value - anchor[axis] * this.scale);
    this.draw();
  }

  draw() {
    const context = this.canvas.getContext("2d");
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(...this.#offset);
    context.scale(this.scale, this.scale);
    this.editor?.draw(context);
  }

  #toImage(position) {
    return position.map((value, axis) => (value - this.#offset[axis]) / this.scale);
  }

  #onDown(event) {
    this.canvas.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, getPosition(event));
    this.#gesture?.drag?.cancel();
    const isEdit = this.#pointers.size === 1 && event.button === 0;
    this.#gesture = { start: getPosition(event), isClick: isEdit, drag: null };
  }

  #onMove(event) {
    const previous = this.#pointers.get(event.pointerId);
    const gesture = this.#gesture;
    if (!previous || !gesture) return;
    const position = getPosition(event);
    if (gesture.isClick) {
      if (getDistance(position, gesture.start) < DRAG_THRESHOLD) return;
      gesture.isClick = false;
      gesture.drag = this.editor?.startDrag(this.#toImage(gesture.start), event);
    }
    const other = [...this.#pointers].find(([id]) => id !== event.pointerId)?.[1];
    this.#pointers.set(event.pointerId, position);
    if (gesture.drag) {
      gesture.drag.move(this.#toImage(position));
    } else {
      const count = this.#pointers.size;
      this.#offset = this.#offset.map((value, i) => value + (position[i] - previous[i]) / count);
      if (other) {
        const center = position.map((value, axis) => (value + other[axis]) / 2);
        this.zoom(getDistance(position, other) / (getDistance(previous, other) || 1), center);
      }
    }
    this.draw();
  }

  #onUp(event) {
    const gesture = this.#gesture;
    if (!this.#pointers.delete(event.pointerId) || !gesture) return;
    if (event.type === "pointercancel") gesture.drag?.cancel();
    else if (gesture.isClick) this.editor?.onClick(this.#toImage(gesture.start), event);
    else gesture.drag?.end();
    this.#gesture = { isClick: false, drag: null };
    this.draw();
  }
}

export function getDistance(first, second) {
  return Math.hypot(first[0] - second[0], first[1] - second[1]);
}

function getPosition(event) {
  const { left, top } = event.currentTarget.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}
