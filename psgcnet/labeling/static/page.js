// Connects the controls to the server. Requests are sent one at a time, in order.

import { getClassColor, PointEditor, SizeEditor } from "./editors.js";
import { setText, showProgress } from "./progress.js";
import { Viewport } from "./viewport.js";

const POLL_INTERVAL = 1000; // ms
const getElement = (id) => document.getElementById(id);
const viewport = new Viewport(getElement("canvas"));
const classes = { names: [], selected: null };
let state = null;
let editor = null;
let queue = Promise.resolve();
let isNavigating = false;

async function request(path, body) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("The server has stopped, and changes are not saved. Start it again.");
  });
  const content = await response.json().catch(() => ({}));
  if (response.ok) return content;
  const message = typeof content.detail === "string" ? content.detail : response.statusText;
  throw Object.assign(new Error(message), { isStale: response.status === 409 });
}

function enqueue(action) {
  queue = queue.then(action).catch(async (error) => {
    setText("message", error.message);
    getElement("message").hidden = false;
    if (error.isStale) await showStep(await request("state"));
  }).catch(console.error);
  return queue;
}

// Sends the editor's points, unless the server has them.
async function savePoints(source) {
  const { points, window } = source;
  if (source !== editor || points === window.points) return;
  const { name, revision } = window;
  state = await request("points", { name, revision, points });
  Object.assign(window, { points, revision: revision + 1 });
  getElement("message").hidden = true;
  showPanel();
}

async function navigate(path, getBody = () => ({})) {
  if (isNavigating) return;
  const source = editor;
  isNavigating = true;
  document.body.ariaBusy = true;
  if (source) source.isLocked = true;
  await enqueue(async () => {
    if (source !== editor) return;
    if (source instanceof PointEditor) await savePoints(source);
    await showStep(await request(path, getBody(source)));
    getElement("message").hidden = true;
  });
  if (source) source.isLocked = false;
  isNavigating = document.body.ariaBusy = false;
}

async function loadImage(url) {
  const image = new Image();
  image.src = url;
  await image.decode();
  return image;
}

async function showStep(next) {
  let box = [0, 0, 1, 1];
  if (next.step === "window") {
    const image = await loadImage(`api/view?${new URLSearchParams({ name: next.window.name })}`);
    const created = new PointEditor(viewport, image, next.window, classes, () => {
      showPanel();
      viewport.draw();
      enqueue(() => savePoints(created));
    });
    editor = created;
    box = next.window.view_box;
  } else if (next.step === "size") {
    const image = await loadImage(`api/overview?index=${next.overview.index}`);
    editor = new SizeEditor(viewport, image, (size) => {
      getElement("size").value = size.toFixed(1);
    });
    box = [0, 0, ...next.overview.size];
    setText("overview-name", next.overview.input);
    getElement("class-names").value ||= next.classes.join(", ");
    getElement("size").required = !next.has_model;
    getElement("size").placeholder = next.has_model ? "empty keeps the model's scale" : "";
  } else {
    editor = null;
  }
  state = next;
  showPanel();
  viewport.show(editor, box);
}

function showPanel() {
  for (const section of document.querySelectorAll("[data-step]")) {
    section.hidden = section.dataset.step !== state.step;
  }
  getElement("progress").hidden = state.step === "size";
  showProgress(state);
  if (!(editor instanceof PointEditor)) return;

  const { input, frame, box, is_confirmed, proposed_count } = editor.window;
  setText("title", `Window ${state.index + 1}${is_confirmed ? ", confirmed" : ""}`);
  setText("source", `${input}${frame === null ? "" : `, frame ${frame}`}, at ${box[0]}, ${box[1]}`);
  setText("instruction", (proposed_count ? "Correct the proposed points. " : "")
    + "Each object whose center is inside the frame needs one point.");
  getElement("undo").disabled = !editor.canUndo;
  getElement("back").disabled = state.index === 0;
  getElement("hide").ariaPressed = editor.isHidden;
  getElement("class-form").hidden = state.mode === "survey";

  classes.names = state.classes;
  if (!classes.names.includes(classes.selected)) classes.selected = classes.names[0];
  const container = getElement("classes");
  classes.names.forEach((name, index) => {
    const button = container.children[index]
      ?? container.appendChild(document.createElement("button"));
    button.textContent = `${name}: ${editor.points.filter((point) => point[2] === name).length}`;
    button.title = index < 9 ? `Key ${index + 1}` : "";
    button.ariaPressed = name === classes.selected;
    button.style.borderLeftColor = getClassColor(index);
    button.onclick = () => selectClass(index);
  });
}

function selectClass(index) {
  classes.selected = classes.names[index] ?? classes.selected;
  showPanel();
}

function toggleHidden() {
  editor.isHidden = !editor.isHidden;
  showPanel();
  viewport.draw();
}

// Each button's keys and action.
const ACTIONS = {
  "confirm": [["enter"], () => navigate("confirm", ({ window: { name, revision } }) => ({ name, revision }))],
  "skip": [["s"], () => navigate("skip", ({ window: { name } }) => ({ name }))],
  "back": [["b"], () => navigate("back")],
  "review": [["b"], () => navigate("back")],
  "another": [[], () => navigate("overview")],
  "undo": [["u", "ctrl+z"], () => editor.undo()],
  "clear": [["c"], () => editor.replace([])],
  "hide": [["h"], toggleHidden],
  "zoom-in": [["+", "="], () => viewport.zoom(1.5)],
  "zoom-out": [["-"], () => viewport.zoom(1 / 1.5)],
  "fit": [["0"], () => viewport.fit()],
};
for (const [id, [, action]] of Object.entries(ACTIONS)) getElement(id).onclick = action;

// After a click on a button, Enter confirms; after Tab, it presses the focused button.
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
viewport.canvas.addEventListener("pointerdown", () => document.activeElement.blur());
document.addEventListener("keydown", (event) => {
  const key = (event.ctrlKey || event.metaKey ? "ctrl+" : "") + event.key.toLowerCase();
  if (event.target.matches(key === "enter" ? "input, button" : "input") || event.altKey) return;
  if (/^[1-9]$/.test(key)) selectClass(key - 1);
  for (const [id, [keys]] of Object.entries(ACTIONS)) {
    if (keys.includes(key) && getElement(id).checkVisibility()) {
      event.preventDefault();
      if (!event.repeat || id === "undo") getElement(id).click();
    }
  }
});

getElement("size").oninput = (event) => {
  editor.size = event.target.valueAsNumber;
  viewport.draw();
};
getElement("start-form").onsubmit = (event) => {
  event.preventDefault();
  document.activeElement.blur();
  navigate("start", ({ center }) => ({
    center,
    size: getElement("size").valueAsNumber || null,
    classes: getElement("class-names").value.split(",").filter((name) => name.trim()),
  }));
};
getElement("class-form").onsubmit = (event) => {
  event.preventDefault();
  enqueue(async () => {
    state = await request("classes", { name: getElement("new-class").value });
    classes.selected = state.classes.at(-1);
    event.target.reset();
    document.activeElement.blur();
    showPanel();
  });
};
addEventListener("beforeunload", (event) => {
  if (editor instanceof PointEditor && editor.points !== editor.window.points) event.preventDefault();
});

enqueue(async () => showStep(await request("state")));
setInterval(() => {
  if (!state?.is_training) return;
  enqueue(async () => {
    const { is_training, error } = await request("state");
    showProgress(Object.assign(state, { is_training, error }));
  });
}, POLL_INTERVAL);
