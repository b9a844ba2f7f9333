// Filters, keyboard movement and the trial view. Text from a run enters the page only as text nodes.
// The address holds the filters and the open trials, and `showAddress` makes the page agree with it.
"use strict";

const MARKS = { passed: "✓", failed: "✕", unresolved: "?" };
const FOLD_AT = 480;
const FOLD_ANSWER_AT = 160;

const byId = (id) => document.getElementById(id);
const tasks = [...document.querySelectorAll(".task")];
const filters = [...byId("filters").querySelectorAll("select, input")];
const dialog = byId("detail");
const parsed = new Map();

function dataOf(task) {
  if (!parsed.has(task)) parsed.set(task, JSON.parse(task.querySelector("script").textContent));
  return parsed.get(task);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children) if (child) made.append(child);
  return made;
}

// Filters

// The text in Find as a pattern whose one group is the match, or null.
function sought() {
  const text = byId("find").value.trim();
  return text ? new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
}

// The indexes of the task's trials that the verdict, the source and Find all let through.
function matchingTrials(task, pattern) {
  const data = dataOf(task);
  const [verdict, source] = [byId("verdict").value, byId("source").value];
  let found = [...data.trials.keys()];
  const holds = (...texts) => texts.some((text) => typeof text === "string" && pattern.test(text));
  if (pattern && !holds(task.dataset.id, task.dataset.variant)) {
    const rows = data.rows.map((row) => holds(...row));
    const inTrials = found.filter((index) => {
      const { ending, reason, facts, detail, advice, events, changes, grades } = data.trials[index];
      return holds(ending, reason, facts, detail, advice) || [events, changes, grades].flat().some((at) => rows[at]);
    });
    // What is said of the task as a whole stands for all its trials, unless some hold the text themselves.
    const why = task.querySelector(".why").textContent;
    if (inTrials.length || !holds(data.prompt, why, ...data.facts, ...data.differences)) found = inTrials;
  }
  return found.filter((index) => {
    const trial = data.trials[index];
    return (!verdict || [trial.verdict, trial.ending].includes(verdict)) && (!source || trial.sources.includes(source));
  });
}

function filter() {
  const [variant, shape, kind, tag] = ["only-variant", "shape", "kind", "tag"].map((id) => byId(id)?.value);
  const pattern = sought();
  const picksTrials = Boolean(pattern || byId("verdict").value || byId("source").value);
  let [shown, trials] = [0, 0];
  for (const group of document.querySelectorAll(".group")) {
    let rows = 0;
    for (const task of group.children) {
      const facts = task.dataset;
      const fits =
        (!variant || facts.variant === variant) &&
        (!shape || facts.shape === shape) &&
        (!kind || facts.kind === kind) &&
        (!tag || dataOf(task).tags.includes(tag));
      const found = new Set(fits && picksTrials ? matchingTrials(task, pattern) : []);
      task.querySelectorAll(".mark").forEach((mark, index) => {
        mark.classList.toggle("found", found.has(index));
        mark.ariaDescription = found.has(index) ? "matches" : null;
      });
      task.hidden = !fits || (picksTrials && !found.size);
      rows += !task.hidden;
      trials += found.size;
    }
    group.hidden = !rows;
    group.style.setProperty("--rows", rows);
    shown += rows;
  }
  const marked = picksTrials ? `, ${trials.toLocaleString("en")} ${trials === 1 ? "trial" : "trials"} marked` : "";
  byId("matching").value = `${shown.toLocaleString("en")} of ${tasks.length.toLocaleString("en")} shown${marked}`;
}

// One trial

function highlighted(text) {
  const pattern = sought();
  const parts = new DocumentFragment();
  (pattern ? text.split(pattern) : [text]).forEach((part, at) => parts.append(at % 2 ? element("mark", "", part) : part));
  return parts;
}

// A long text is cut, unless that would hide what Find looks for.
function folded(tag, className, text, length = FOLD_AT) {
  if (!text) return null;
  if (text.length <= length * 1.25 || sought()?.test(text)) return element(tag, className, highlighted(text));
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
  const badges = element("span", "", element("span", `badge ${source.split(" ")[0]}`, highlighted(source)));
  if (differs) badges.append(element("span", "badge difference", differs));
  const parts = [name, folded("code", "", text), folded("code", "answer", `→ ${answer}`, FOLD_ANSWER_AT), badges];
  return element("li", differs ? "differs" : "", ...parts);
}

function section(title, items) {
  const list = element("ol", "rows");
  for (const item of items) list.append(item);
  return items.length ? element("div", "", element("h3", "", title), list) : null;
}

// For each of two lists of calls, the positions that are left out of a longest sequence that both hold.
function outOfStep(left, right) {
  const longest = Array.from({ length: left.length + 1 }, () => new Uint16Array(right.length + 1));
  for (let i = left.length - 1; i >= 0; i--) {
    for (let j = right.length - 1; j >= 0; j--) {
      longest[i][j] = left[i] === right[j] ? longest[i + 1][j + 1] + 1 : Math.max(longest[i + 1][j], longest[i][j + 1]);
    }
  }
  const rest = [[], []];
  for (let i = 0, j = 0; i < left.length || j < right.length; ) {
    if (left[i] === right[j]) [i, j] = [i + 1, j + 1];
    else if (j === right.length || (i < left.length && longest[i + 1][j] >= longest[i][j + 1])) rest[0].push(i++);
    else rest[1].push(j++);
  }
  return rest;
}

// The transcript of each trial in the pair, with the calls marked that the other made never, less often or elsewhere.
function transcripts(data, pair) {
  const events = pair.map((index) => data.trials[index].events.map((number) => data.rows[number]));
  const calls = events.map((rows) => rows.map((row) => row[4]).filter((call) => call !== undefined));
  const rest = pair.length === 2 ? outOfStep(...calls) : [[], []];
  return events.map((rows, side) => {
    const other = 1 - side;
    const spare = rest[other].map((at) => calls[other][at]);
    const marks = new Map();
    for (const at of rest[side]) {
      const call = calls[side][at];
      const moved = spare.indexOf(call);
      if (moved >= 0) spare.splice(moved, 1);
      const how = moved >= 0 ? "in another order than" : calls[other].includes(call) ? "more often than" : "not";
      marks.set(at, `${how} in trial ${pair[other]}`);
    }
    let position = 0;
    return rows.map((row) => rowItem(row, row[4] !== undefined && marks.get(position++)));
  });
}

function commandLine(title, command) {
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
  return element("div", "", element("h3", "", title), element("div", "command", code, copy));
}

function pane(data, pair, side, transcript) {
  const trial = data.trials[pair[side]];
  const picker = element("select", "");
  picker.ariaLabel = side ? "Trial to compare with" : "Trial";
  data.trials.forEach((each, at) => picker.add(new Option(`trial ${at}: ${each.verdict}`, at)));
  picker.value = pair[side];
  picker.onchange = () => {
    const chosen = Number(picker.value);
    const [trial, versus] = pair.includes(chosen) ? pair.toReversed() : pair.with(side, chosen);
    history.replaceState(history.state, "", addressWith({ ...Object.fromEntries(asked()), trial, versus }));
    showPair(data, [trial, versus]);
    dialog.querySelectorAll("select")[side].focus();
  };
  const rows = (numbers) => numbers.map((number) => rowItem(data.rows[number]));
  const why = [
    element("div", "picker", element("span", `mark ${trial.verdict}`, MARKS[trial.verdict]), picker),
    folded("p", "text reason", trial.reason),
    folded("p", "quiet facts", trial.facts),
    section("Grades", rows(trial.grades)),
    trial.detail && element("div", "", element("h3", "", "Detail"), folded("code", "text", trial.detail)),
    trial.advice && element("div", "", element("h3", "", "An edit that may help"), folded("p", "text", trial.advice)),
    commandLine(trial.verdict === "unresolved" ? "To finish it" : "In the terminal", trial.command),
  ];
  const story = [section("Transcript", transcript), section("State changes", rows(trial.changes))];
  return element("section", "pane", element("div", "", ...why), element("div", "", ...story));
}

function showPair(data, pair) {
  byId("panes").replaceChildren(...transcripts(data, pair).map((rows, side) => pane(data, pair, side, rows)));
}

// By default, the worst trial that the filters mark, beside one with the opposite verdict or else one that differs.
function pairOf(task, trial, versus) {
  const { trials } = dataOf(task);
  const all = [...trials.keys()];
  const first = (among, ...verdicts) => verdicts.flatMap((each) => among.filter((at) => trials[at].verdict === each))[0];
  const marks = task.querySelectorAll(".mark");
  const found = all.filter((at) => marks[at].classList.contains("found"));
  trial ??= first(found.length ? found : all, "failed", "unresolved", "passed");
  const others = all.filter((at) => at !== trial);
  versus ??= trials[trial].verdict === "passed" ? first(others, "failed", "unresolved") : first(others, "passed");
  versus ??= others.find((at) => `${trials[at].events}` !== `${trials[trial].events}`) ?? others[0];
  return versus === undefined ? [trial] : [trial, versus];
}

function showTask(task, pair) {
  const data = dataOf(task);
  const { id, variant } = task.dataset;
  byId("detail-title").textContent = variant ? `${id}, with ${variant}` : id;
  byId("facts").textContent = data.facts.join(" · ");
  byId("prompt").replaceChildren(folded("p", "text", data.prompt, FOLD_ANSWER_AT) ?? "");
  byId("prompt").hidden = !data.prompt;
  byId("differences").hidden = !data.differences.length;
  byId("differences").lastChild.replaceChildren(...data.differences.map((text) => folded("li", "", text)));
  showPair(data, pair);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

// The address

const asked = () => new URLSearchParams(location.hash.slice(1));

function addressWith(opened) {
  const fields = Object.entries({ ...opened, ...Object.fromEntries(filters.map((each) => [each.id, each.value])) });
  const fragment = `${new URLSearchParams(fields.filter(([, value]) => (value ?? "") !== ""))}`;
  return location.href.split("#")[0] + (fragment && `#${fragment}`);
}

// The task and the trials that the fields name. If the run has no such thing, `missing` says which.
function lookUp(fields) {
  const [id, variant] = [fields.get("task"), fields.get("variant")];
  const task = tasks.find(({ dataset }) => dataset.id === id && dataset.variant === (variant ?? dataset.variant));
  if (!task) return { missing: `task “${id}”${variant ? ` with ${variant}` : ""}` };
  const indexes = dataOf(task).trials.map((_, at) => `${at}`);
  const named = [fields.get("trial"), fields.get("versus")];
  const absent = named.find((each) => each !== null && !indexes.includes(each));
  if (absent !== undefined) return { missing: `trial “${absent}” of ${id}, whose trials are 0 to ${indexes.at(-1)}` };
  return { task, pair: pairOf(task, ...named.map((each) => (each === null ? undefined : Number(each)))) };
}

function showAddress() {
  const fields = asked();
  const absent = [];
  for (const each of filters) {
    const value = fields.get(each.id) ?? "";
    each.value = value;
    if (each.selectedIndex === -1) {
      absent.push(`${each.labels[0].firstChild.data.trim().toLowerCase()} “${value}”`);
      each.value = "";
    }
  }
  filter();
  const { task, pair, missing } = fields.has("task") ? lookUp(fields) : {};
  if (missing) absent.push(missing);
  if (task) showTask(task, pair);
  else dialog.close();
  byId("notice").textContent = absent.map((each) => `This run has no ${each}.`).join(" ");
  byId("notice").hidden = !absent.length;
  if (absent.length) byId("notice").scrollIntoView();
}

// Opening adds one entry to the history, so that Back closes the trial.
function openTask(task, index) {
  const [trial, versus] = pairOf(task, index);
  const { id, variant } = task.dataset;
  history.pushState({ opened: true }, "", addressWith({ task: id, variant, trial, versus }));
  showAddress();
}

function leaveTask() {
  if (history.state?.opened) history.back();
  else {
    history.replaceState(null, "", addressWith({}));
    showAddress();
  }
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
  if (column >= 0) openTask(task, column ? column - 1 : undefined);
};
for (const link of document.querySelectorAll(".moved a")) {
  link.onclick = (event) => {
    const { task } = lookUp(new URLSearchParams(link.hash.slice(1)));
    if (!task || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // The link's own address would drop the filters.
    openTask(task);
  };
}
byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").oninput = () => {
  byId("notice").hidden = true;
  filter();
  history.replaceState(null, "", addressWith({}));
};
byId("close").onclick = () => dialog.close();
dialog.onclose = () => {
  if (!dialog.open && asked().has("task") && lookUp(asked()).task) leaveTask();
};
byId("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
};
onpopstate = showAddress;
showAddress();
