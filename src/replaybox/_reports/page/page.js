// Filters, keyboard movement and the trial view. Text from a run enters the page only as text nodes.
"use strict";

const MARKS = { passed: "✓", failed: "✕", unresolved: "?" };
const FOLD_AT = 480;
const FOLD_ANSWER_AT = 160;
const NOT_RUN = { verdict: "unresolved", reason: "not run", detail: "", events: [], changes: [], grades: [] };

const byId = (id) => document.getElementById(id);
const tasks = [...document.querySelectorAll(".task")];
const dialog = byId("detail");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children) if (child) made.append(child);
  return made;
}

// Filters

function filter() {
  const [variant, shape, kind, tag, find] = ["variant", "shape", "kind", "tag", "find"].map((id) => byId(id)?.value);
  const wanted = find.trim().toLowerCase();
  let matching = 0;
  for (const group of document.querySelectorAll(".group")) {
    let rows = 0;
    for (const task of group.children) {
      const facts = task.dataset;
      const matches =
        (!variant || facts.variant === variant) &&
        (!shape || facts.shape === shape) &&
        (!kind || facts.kind === kind) &&
        (!tag || facts.tags.split(" ").includes(tag)) &&
        (!wanted || `${facts.id} ${task.querySelector(".why").textContent}`.toLowerCase().includes(wanted));
      task.hidden = !matches;
      rows += matches;
    }
    group.hidden = !rows;
    group.style.setProperty("--rows", rows);
    matching += rows;
  }
  byId("matching").value = `${matching.toLocaleString("en")} of ${tasks.length.toLocaleString("en")} shown`;
}

// One trial

function folded(tag, className, text, length = FOLD_AT) {
  if (text.length <= length * 1.25) return element(tag, className, text);
  const more = element("button", "more", `show all ${text.length.toLocaleString("en")} characters`);
  const whole = element(tag, className, `${text.slice(0, length)}… `, more);
  more.onclick = () => {
    whole.textContent = text;
    whole.tabIndex = -1;
    whole.focus({ preventScroll: true });
  };
  return whole;
}

function rowItem([label, text, answer, source], differs) {
  const name = element("span", "label", label);
  if (["write", "FAIL", "error"].includes(label)) name.classList.add(label);
  if (!source) return element("li", "", name, folded(label === "changed" ? "code" : "span", "text", text));
  const badges = element("span", "", element("span", `badge ${source.split(" ")[0]}`, source));
  if (differs) badges.append(element("span", "badge difference", differs));
  const parts = [name, folded("code", "", text), folded("code", "answer", `→ ${answer}`, FOLD_ANSWER_AT), badges];
  return element("li", differs ? "differs" : "", ...parts);
}

function section(title, items) {
  const list = element("ol", "rows");
  for (const item of items) list.append(item);
  return items.length ? element("div", "", element("h3", "", title), list) : null;
}

// Marks each call that the other trial did not make, or made fewer times.
function transcript(data, index, otherIndex) {
  const other = data.trials[otherIndex];
  const spare = new Map();
  for (const number of other?.events ?? []) {
    const call = data.rows[number][4];
    spare.set(call, (spare.get(call) ?? 0) + 1);
  }
  return (data.trials[index] ?? NOT_RUN).events.map((number) => {
    const call = data.rows[number][4];
    if (!other || call === undefined) return rowItem(data.rows[number]);
    const left = spare.get(call);
    if (left) spare.set(call, left - 1);
    return rowItem(data.rows[number], left ? "" : `${left === 0 ? "more often than" : "not"} in trial ${otherIndex}`);
  });
}

function commandLine(command) {
  const code = element("code", "", command);
  const copy = element("button", "", "Copy");
  copy.onclick = async () => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(command);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "Selected"; // The browser withholds the clipboard.
    }
  };
  return element("div", "", element("h3", "", "In the terminal"), element("div", "command", code, copy));
}

function pane(data, pair, side) {
  const index = pair[side];
  const trial = data.trials[index] ?? NOT_RUN;
  const picker = element("select", "");
  picker.ariaLabel = side ? "Trial to compare with" : "Trial";
  data.trials.forEach((each, at) => picker.add(new Option(`trial ${at}: ${(each ?? NOT_RUN).verdict}`, at)));
  picker.value = index;
  picker.onchange = () => {
    showPair(data, pair.with(side, Number(picker.value)));
    dialog.querySelectorAll("select")[side].focus();
  };
  const rows = (numbers) => numbers.map((number) => rowItem(data.rows[number]));
  return element(
    "section",
    "pane",
    element("div", "picker", element("span", `mark ${trial.verdict}`, MARKS[trial.verdict]), picker),
    folded("p", "text reason", trial.reason),
    trial.took && element("p", "quiet took", trial.took),
    section("Transcript", transcript(data, index, pair[1 - side])),
    section("State changes", rows(trial.changes)),
    section("Grades", rows(trial.grades)),
    section("Detail", trial.detail ? [element("li", "", element("code", "", trial.detail))] : []),
    trial.command && commandLine(trial.command),
  );
}

function showPair(data, pair) {
  byId("panes").replaceChildren(...pair.map((_, side) => pane(data, pair, side)));
  const address = { task: data.id, trial: pair[0], ...(data.variant && { variant: data.variant }) };
  history.replaceState(null, "", `#${new URLSearchParams(address)}`);
}

// Opens a trial, by default the first that did not pass, beside one with the opposite verdict.
function openTask(task, wanted) {
  const data = JSON.parse(task.querySelector("script").textContent);
  const verdicts = data.trials.map((trial) => (trial ?? NOT_RUN).verdict);
  const first = (...kinds) => kinds.map((kind) => verdicts.indexOf(kind)).find((at) => at >= 0);
  const index = wanted in verdicts ? wanted : first("failed", "unresolved", "passed");
  const other = verdicts[index] === "passed" ? first("failed", "unresolved") : first("passed");
  byId("detail-title").textContent = data.variant ? `${data.id}, with ${data.variant}` : data.id;
  byId("facts").textContent = data.facts.join(" · ");
  byId("prompt").textContent = data.prompt;
  byId("prompt").hidden = !data.prompt;
  byId("differences").hidden = !data.differences.length;
  byId("differences").lastChild.replaceChildren(...data.differences.map((text) => element("li", "", text)));
  showPair(data, other === undefined ? [index] : [index, other]);
  dialog.showModal();
  dialog.scrollTop = 0;
}

function openFromAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const isAsked = ({ id, variant }) => id === asked.get("task") && variant === (asked.get("variant") ?? variant);
  const task = tasks.find((each) => isAsked(each.dataset));
  if (task) openTask(task, Number(asked.get("trial") ?? NaN));
}

// The grid: a row's buttons are its name and then its trials.

function locate(event) {
  const task = event.target.closest(".task");
  return [task, task ? [...task.querySelectorAll("button")].indexOf(event.target) : -1];
}

function move(event) {
  const [task, column] = locate(event);
  const step = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  if (!step || column < 0 || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const shown = tasks.filter((each) => !each.hidden);
  const buttons = (shown[shown.indexOf(task) + step[0]] ?? task).querySelectorAll("button");
  buttons[Math.max(0, Math.min(column + step[1], buttons.length - 1))].focus();
}

byId("grid").onkeydown = move;
byId("grid").onclick = (event) => {
  const [task, column] = locate(event);
  if (column >= 0) openTask(task, column - 1);
};
byId("filters").oninput = filter;
byId("close").onclick = () => dialog.close();
dialog.onclose = () => dialog.open || history.replaceState(null, "", location.href.split("#")[0]);
byId("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
};
onhashchange = openFromAddress;
onpageshow = filter; // By now the browser has put back the filters of an earlier visit.
openFromAddress();
