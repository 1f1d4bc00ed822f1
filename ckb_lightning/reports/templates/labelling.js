// An answer is a list with a text for each field, UNSURE, or [] for none.
const state = JSON.parse(document.getElementById("state").textContent);
const cards = [...document.querySelectorAll(".question")];
const classes = new Map(state.classes);
const UNSURE = "unsure", NEW = "new:", NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
// With classes that are named by numbers, a digit is the start of a name.
const hotkeys = state.classes.length > 0 && !state.classes.some(([name]) => /^\d/.test(name));
const fields = card => [...card.querySelectorAll("input")];
const unsaved = new Map();

// Storage is read afresh each time, as another tab may have written to it.
function answer(card) {
  let text = unsaved.get(card);
  try { text ??= localStorage.getItem(`ckb ${card.dataset.key}`); } catch {}
  return JSON.parse(text ?? card.dataset.earlier);
}

function save(card, value) {
  try { localStorage.setItem(`ckb ${card.dataset.key}`, JSON.stringify(value)); }
  catch { unsaved.set(card, JSON.stringify(value)); }
  show(card);
  count();
}

const isLabelled = card => answer(card) !== UNSURE && answer(card).length > 0;
const bare = label => classes.has(label) ? label : label.replace(NEW, "");
const added = () => classes.size ? cards.filter(isLabelled).map(card => answer(card)[0]).filter(label => !classes.has(label)) : [];
const labels = () => [...new Set([...classes.keys(), ...added()])];

function show(card) {
  const value = answer(card), known = isLabelled(card);
  fields(card).forEach((field, n) => field.value = known ? bare(value[n]) : "");
  const isNew = known && classes.size && !classes.has(value[0]);
  say(card, known ? `Saved${isNew ? " as a new class" : ""}: ${value.map(bare).join(", ")}` : value === UNSURE ? "Cannot tell" : "", false);
  card.classList.toggle("done", known || value === UNSURE);
}

function say(card, text, refused) {
  card.querySelector(".status").textContent = text;
  card.classList.toggle("refused", refused);
  delete card.dataset.offered;
}

function count() {
  const risk = unsaved.size ? " This browser cannot keep them: download before you leave." : "";
  for (const section of document.querySelectorAll("section")) {
    const own = [...section.querySelectorAll(".question")];
    section.querySelector(".progress").textContent = `${own.filter(isLabelled).length} of ${own.length} labelled.${risk}`;
  }
  document.getElementById("classes").replaceChildren(...labels().map(label => new Option(bare(label))));
}

function moveOn(card) {
  const section = card.closest("section"), own = [...section.querySelectorAll(".question")];
  const next = own[own.indexOf(card) + 1];
  (next ? fields(next)[0] : section.querySelector(".bar button")).focus();
}

function choose(card, value) {
  save(card, value);
  moveOn(card);
}

// Saves what is typed, or says why not. A name that is no class has to be confirmed.
function commit(card, confirmed) {
  const typed = fields(card).map(field => field.value.trim());
  if (typed.every(text => !text)) {
    if (isLabelled(card)) save(card, []); else show(card);
    return true;
  }
  let value = typed, problem = "";
  if (classes.size) {
    typed[0] = bare(typed[0]);
    const alike = labels().filter(label => bare(label).toLowerCase() === typed[0].toLowerCase());
    value = [alike.find(label => bare(label) === typed[0]) ?? alike[0] ?? NEW + typed[0]];
    if (!alike.length && !confirmed) problem = `No class is called "${typed[0]}". Press Enter to add it as a new class.`;
  } else if (!typed.every(text => NUMBER.test(text) && isFinite(text))) {
    problem = "Write a plain number in each field, such as 1250.5, with no commas or units.";
  }
  if (!problem) {
    save(card, value);
    return true;
  }
  const kept = fields(card).map(field => field.value);
  save(card, []);
  fields(card).forEach((field, n) => field.value = kept[n]);
  say(card, `Not saved. ${problem}`, true);
  card.dataset.offered = kept[0].trim();
  return false;
}

for (const card of cards) {
  const own = fields(card), named = state.classes.length <= 12 ? state.classes : [];
  const choices = named.map(([name], n) => [hotkeys && n < 9 ? `${name} (${n + 1})` : name, [name]]);
  for (const [text, value] of [...choices, ["Cannot tell (?)", UNSURE]]) {
    const button = Object.assign(document.createElement("button"), { textContent: text, tabIndex: -1 });
    button.addEventListener("mousedown", event => event.preventDefault());
    button.addEventListener("click", () => choose(card, value));
    card.querySelector(".choices").append(button);
  }
  for (const field of own) field.addEventListener("focus", () => field.select());
  card.addEventListener("focusout", event => own.includes(event.target) && !own.includes(event.relatedTarget) && commit(card, false));
  card.addEventListener("input", event => {
    const text = event.target.value, longer = labels().filter(label => bare(label).startsWith(text));
    const picked = !event.inputType || event.inputType === "insertReplacementText";
    if (classes.has(text) && (picked || (/^\d+$/.test(text) && longer.length === 1))) choose(card, [text]);
  });
  card.addEventListener("keydown", event => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    const field = own.includes(event.target) ? event.target : null;
    const typing = field && field.selectionEnd - field.selectionStart < field.value.length;
    const numbered = hotkeys && /^[1-9]$/.test(event.key) && state.classes[event.key - 1];
    if (numbered && !typing) choose(card, [numbered[0]]);
    else if (event.key === "?" && !typing) choose(card, UNSURE);
    else if (event.key === "Delete" && !(typing && field.selectionStart < field.value.length)) save(card, []);
    else if (event.key !== "Enter" || !field) return;
    else if (own[own.indexOf(field) + 1]) own[own.indexOf(field) + 1].focus();
    else if (commit(card, card.dataset.offered === field.value.trim())) moveOn(card);
    event.preventDefault();
  });
}

function refresh() {
  cards.filter(card => !card.classList.contains("refused")).forEach(show);
  count();
}
window.addEventListener("storage", refresh);
refresh();

for (const button of document.querySelectorAll(".bar button")) button.addEventListener("click", () => {
  const own = [...button.closest("section").querySelectorAll(".question")].filter(isLabelled);
  const rows = [
    state.headers,
    ...(button.id === "download" ? state.rest : []),
    ...own.map(card => [card.dataset.cell, ...answer(card).map(label => classes.get(label) ?? label), card.dataset.chosen, card.dataset.mark]),
  ];
  const quote = cell => `"${String(cell).replaceAll('"', '""')}"`;
  const text = rows.map(row => row.map(quote).join(",") + "\r\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  link.download = button.dataset.file;
  link.click();
});
