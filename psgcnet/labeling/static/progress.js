// The progress panel. A proposal's error is measured before the model has seen its window.

const RECENT_COUNT = 10, MAX_BARS = 40;

export function showProgress(state) {
  const windows = state.mode === "survey"
    ? `${state.confirmed_windows} of ${state.window_count}`
    : state.confirmed_windows;
  setText("totals", `Confirmed: ${windows} windows, ${state.confirmed_points} points`);
  let status = state.is_training ? "The model is being updated." : "";
  if (state.error) status = `The model was not updated: ${state.error}`;
  setText("status", status);
  setText("accuracy", describeErrors(state.proposals.slice(-RECENT_COUNT)));

  const proposals = state.proposals.slice(-MAX_BARS);
  const limit = Math.max(1, ...proposals.map((item) => Math.abs(item.proposed - item.confirmed)));
  document.getElementById("errors").replaceChildren(...proposals.map(({ proposed, confirmed }) => {
    const height = (50 * Math.abs(proposed - confirmed)) / limit;
    const bar = document.createElement("div");
    bar.title = `${proposed} proposed, ${confirmed} confirmed`;
    bar.style.height = `max(${height}%, 1px)`;
    bar.style.top = `${proposed > confirmed ? 50 - height : 50}%`;
    return bar;
  }));
}

export function setText(id, text) {
  document.getElementById(id).textContent = text;
}

function describeErrors(proposals) {
  if (!proposals.length) return "";
  let error = 0, total = 0;
  for (const { proposed, confirmed } of proposals) {
    error += Math.abs(proposed - confirmed);
    total += confirmed;
  }
  const fraction = total ? ` (${Math.round((100 * error) / total)}%)` : "";
  return `Count error of the last ${proposals.length} proposals, before your corrections: `
    + `${error} for ${total} objects${fraction}. Bars above the line are overcounts.`;
}
