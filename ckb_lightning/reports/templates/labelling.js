// The script of report.html, with which the user labels rows and downloads the labels as CSV.
//
// A "card" is an element of the class "question". It shows one row of the target, and has one text
// field for a class, or in regression one for each value. Its data attributes are:
//
//   key      The name under which the browser stores its answer.
//   earlier  The answer, as JSON, that stands until the user gives one.
//   cell     The row's name, as the CSV file spells it.
//   chosen   How the row was chosen, for the CSV file.
//   mark     The row's fingerprint, for the CSV file.
//   offered  Set by this script: the text that was last refused, if Enter may add it as a class.
//   edited   Set by this script: whether a field has text that is typed and not yet saved.
//
// An "answer" is a list with a label for each field, or UNSURE, or [] for none. A "label" is a
// number as text, the name of one of the model's classes, or a new name after NEW_CLASS_PREFIX.
// Each <section> of cards has its own count of labels and its own download.
//
// An answer must only ever land on the row that it was given for. So only Enter, "?" and a hotkey
// move on to the next card. Typing and clicking never do, and neither moves anything on the page.

// The answer of a user who cannot tell. It is left out of the download.
const UNSURE = "unsure";
// This prefix tells the next fit that a name is meant as a new class, and is no typing slip.
const NEW_CLASS_PREFIX = "new:";
// A plain number, such as 1250.5 or -1e3.
const NUMBER_PATTERN = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
// With more classes than this, a card has no button for each. Its field suggests them instead.
const MAX_CLASS_BUTTONS = 40;
// With more classes than this, the cards are made wide enough for their buttons.
const FEW_CLASSES = 6;

// The page's data, which is ScriptState in reports/page.py. "classes" has pairs of a class's name
// and its spelling in a CSV file, and is empty in regression. "headers" has the file's column
// names, and "rest" its lines for the earlier labels that have no card.
const state = JSON.parse(document.getElementById("state").textContent);
const csvSpellingOfClass = new Map(state.classes);
const modelClasses = state.classes.map(([name]) => name);
const isClassification = modelClasses.length > 0;

const allCards = cardsIn(document);
// The answers that the browser's storage refused, as JSON by card. They last until the page closes.
const unstoredAnswers = new Map();
// The card that the last key has answered and left, if it did. An Enter or a Tab out of habit must
// not then skip a card, and Backspace goes back.
let cardJustLeft = null;

for (const card of allCards) {
  addChoiceButtons(card);
  addListeners(card);
}
document.addEventListener("keydown", dropStrayKey, { capture: true });
document.addEventListener("mousedown", () => (cardJustLeft = null));
// The event "storage" says that another tab has saved an answer.
window.addEventListener("storage", showAllAnswers);
showAllAnswers();
for (const button of document.querySelectorAll(".bar button")) {
  button.addEventListener("click", () => downloadLabels(button));
}

// Setting a card up

/** Give a card a button for each class, one for "Cannot tell", and one that clears its answer. */
function addChoiceButtons(card) {
  if (modelClasses.length <= MAX_CLASS_BUTTONS) {
    card.querySelector(".choices").classList.toggle("many", modelClasses.length > FEW_CLASSES);
    for (const [index, name] of modelClasses.entries()) {
      addChoiceButton(card, state.has_hotkeys ? `${name} (${index + 1})` : name, [name]);
    }
  }
  addChoiceButton(card, "Cannot tell (?)", UNSURE);
  addChoiceButton(card, "Clear", []);
}

function addChoiceButton(card, caption, answer) {
  const button = document.createElement("button");
  button.textContent = caption;
  // Neither Tab nor a click gives it the focus. A click gives that to its card, so that a key which
  // follows is about the same row, and no keyboard opens on a phone.
  button.tabIndex = -1;
  button.addEventListener("mousedown", event => event.preventDefault());
  button.addEventListener("click", () => {
    saveAnswer(card, answer);
    card.focus({ preventScroll: true });
  });
  card.querySelector(".choices").append(button);
}

function addListeners(card) {
  for (const field of fieldsOf(card)) {
    field.addEventListener("focus", () => field.select());
  }
  card.addEventListener("focusout", event => onFocusOut(card, event));
  card.addEventListener("input", () => (card.dataset.edited = "true"));
  card.addEventListener("keydown", event => onKeyDown(card, event));
}

// Responding to the user

/** Save what is typed once the focus leaves the card's fields. */
function onFocusOut(card, event) {
  const fields = fieldsOf(card);
  const hasLeftFields = fields.includes(event.target) && !fields.includes(event.relatedTarget);
  if (hasLeftFields && card.dataset.edited) {
    saveTypedAnswer(card, { confirmsNewClass: false });
  }
}

/** Drop a key that would act on a card which the user has not yet seen. */
function dropStrayKey(event) {
  const movesOn = event.key === "Enter" || event.key === "?" || classOfHotkey(event.key) !== undefined;
  const isHeldDown = event.repeat && movesOn;
  const isOutOfHabit = cardJustLeft && ["Enter", "Tab"].includes(event.key) && !event.shiftKey;
  const goesBack = cardJustLeft && event.key === "Backspace";
  if (goesBack) {
    focusCard(cardJustLeft);
  }
  cardJustLeft = null;
  if (isHeldDown || isOutOfHabit || goesBack) {
    event.preventDefault();
    event.stopPropagation();
  }
}

/** Handle a class's hotkey, "?", Delete and Enter. Any other key is left to the browser. */
function onKeyDown(card, event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) {
    return;
  }

  // A field's whole text is selected when it gets the focus. Once some of it is not, the user is
  // typing, and a key that would edit the text keeps that meaning.
  const field = event.target;
  const isInField = fieldsOf(card).includes(field);
  const isTyping = isInField && field.selectionEnd - field.selectionStart < field.value.length;
  const hasTextToDelete = isTyping && field.selectionStart < field.value.length;
  const hotkeyClass = classOfHotkey(event.key);

  if (hotkeyClass !== undefined && !isTyping) {
    saveAndMoveOn(card, [hotkeyClass]);
  } else if (event.key === "?" && !isTyping) {
    saveAndMoveOn(card, UNSURE);
  } else if (event.key === "Delete" && !hasTextToDelete) {
    saveAnswer(card, []);
  } else if (event.key === "Enter" && isInField) {
    onEnter(card, field);
  } else if (event.key === "Enter" && field === card) {
    focusNextCard(card);
  } else {
    return;
  }
  event.preventDefault();
}

/** Return the name of the class that a key chooses, or undefined if it chooses none. */
function classOfHotkey(key) {
  if (!state.has_hotkeys || !/^[1-9]$/.test(key)) {
    return undefined;
  }
  return modelClasses[Number(key) - 1];
}

/** Go to the card's next field. From its last, save what is typed and go to the next card. */
function onEnter(card, field) {
  const fields = fieldsOf(card);
  const nextField = fields[fields.indexOf(field) + 1];
  if (nextField) {
    nextField.focus();
    return;
  }

  // Enter on a name that has just been refused adds it as a new class.
  const confirmsNewClass = card.dataset.offered === field.value.trim();
  if (!card.dataset.edited) {
    focusNextCard(card);
  } else if (saveTypedAnswer(card, { confirmsNewClass })) {
    focusNextCard(card);
    cardJustLeft = card;
  } else {
    field.select(); // What is typed next replaces the refused text.
  }
}

function saveAndMoveOn(card, answer) {
  saveAnswer(card, answer);
  focusNextCard(card);
  cardJustLeft = card;
}

/** Focus the section's next card, or after its last one the button that downloads them. */
function focusNextCard(card) {
  const section = card.closest("section");
  const cards = cardsIn(section);
  const nextCard = cards[cards.indexOf(card) + 1];
  if (nextCard) {
    focusCard(nextCard);
  } else {
    section.querySelector(".bar button").focus();
  }
}

/** Focus a card's first field, and show its row from the top. */
function focusCard(card) {
  fieldsOf(card)[0].focus({ preventScroll: true });
  // The answer of the "current" card sticks to the window's bottom, however tall its row is.
  document.querySelector(".current")?.classList.remove("current");
  card.classList.add("current");

  card.scrollIntoView({ block: "nearest" });
  const barHeight = card.closest("section").querySelector(".bar").offsetHeight;
  if (card.getBoundingClientRect().top < barHeight) {
    card.scrollIntoView({ block: "start" });
  }
}

// Checking what is typed

/** Save what a card's fields hold, or say why not. Return false if it was refused. */
function saveTypedAnswer(card, { confirmsNewClass }) {
  const texts = fieldsOf(card).map(field => field.value.trim());

  // Blank fields clear a label. They leave UNSURE as it is, whose fields are always blank.
  if (texts.every(text => text === "")) {
    if (isLabelled(card)) {
      saveAnswer(card, []);
    } else {
      showAnswer(card);
      showProgress();
    }
    return true;
  }

  if (isClassification) {
    return saveTypedClass(card, texts[0], confirmsNewClass);
  }
  return saveTypedValues(card, texts);
}

/** Save the class that a text names in any letter case. A new name needs its prefix, or Enter twice. */
function saveTypedClass(card, text, confirmsNewClass) {
  const name = displayName(text);
  const matches = allClassLabels().filter(
    label => displayName(label).toLowerCase() === name.toLowerCase(),
  );
  const isMarkedNew = name !== text && name !== "";
  if (matches.length === 0 && !isMarkedNew) {
    if (mayBeSlip(name)) {
      refuse(card, `No class is called "${name}". To add it, type ${NEW_CLASS_PREFIX}${name}.`);
      return false;
    }
    if (!confirmsNewClass) {
      refuse(card, `No class is called "${name}". Enter adds it.`);
      card.dataset.offered = text;
      return false;
    }
  }

  const exactMatch = matches.find(label => displayName(label) === name);
  const label = exactMatch ?? matches[0] ?? NEW_CLASS_PREFIX + name;
  saveAnswer(card, [label]);
  return true;
}

/** Return whether a name is a number, or has two thirds of its letters in common with a class. */
function mayBeSlip(name) {
  const letters = [...name.toLowerCase()];
  const resembles = known => {
    const sharedLetters = letters.filter(letter => known.toLowerCase().includes(letter));
    return 3 * sharedLetters.length >= 2 * Math.max(letters.length, known.length);
  };
  return /^\d+$/.test(name) || modelClasses.some(resembles);
}

/** Save a regression's values as they were typed, if each is a finite number. */
function saveTypedValues(card, texts) {
  const areNumbers = texts.every(text => NUMBER_PATTERN.test(text) && isFinite(text));
  if (!areNumbers) {
    refuse(card, "Write a plain number, such as 1250.5.");
    return false;
  }

  saveAnswer(card, texts);
  return true;
}

/** Say why a card's typed texts are not saved. They stay to be corrected, and so does its answer. */
function refuse(card, reason) {
  let message = `Not saved. ${reason}`;
  if (isLabelled(card)) {
    message += ` Still saved: ${answerOf(card).map(displayName).join(", ")}`;
  }
  showStatus(card, message, { isRefused: true });
  showProgress();
}

// Keeping answers

/** Return a card's answer. Storage is read each time, as another tab may have written to it. */
function answerOf(card) {
  let json = unstoredAnswers.get(card);
  try {
    json ??= localStorage.getItem(storageKey(card));
  } catch {
    // The browser allows no storage, so it holds no answer.
  }
  return JSON.parse(json ?? card.dataset.earlier);
}

/** Store a card's answer, and bring the card and the counts up to date. */
function saveAnswer(card, answer) {
  const json = JSON.stringify(answer);
  try {
    localStorage.setItem(storageKey(card), json);
  } catch {
    unstoredAnswers.set(card, json);
  }
  showAnswer(card);
  showProgress();
}

function storageKey(card) {
  return `ckb ${card.dataset.key}`;
}

function isLabelled(card) {
  const answer = answerOf(card);
  return answer !== UNSURE && answer.length > 0;
}

// Classes

function isModelClass(label) {
  return csvSpellingOfClass.has(label);
}

/** Return the labels of the model's classes, and then of any new ones among the answers. */
function allClassLabels() {
  if (!isClassification) {
    return [];
  }
  const answeredLabels = allCards.filter(isLabelled).map(card => answerOf(card)[0]);
  return [...new Set([...modelClasses, ...answeredLabels])];
}

/** Return a label as the page shows it, which for a new class is without its prefix. */
function displayName(label) {
  if (isModelClass(label)) {
    return label;
  }
  return label.replace(new RegExp(`^${NEW_CLASS_PREFIX}\\s*`, "i"), "");
}

// Showing answers

/** Show every stored answer. A card keeps a text that was refused, or that is being typed. */
function showAllAnswers() {
  for (const card of allCards) {
    if (!isRefused(card) && !card.dataset.edited) {
      showAnswer(card);
    }
  }
  showProgress();
}

/** Put a card's stored answer in its fields and its status line. */
function showAnswer(card) {
  const answer = answerOf(card);
  const hasLabel = isLabelled(card);
  for (const [index, field] of fieldsOf(card).entries()) {
    field.value = hasLabel ? displayName(answer[index]) : "";
  }

  delete card.dataset.edited;
  showStatus(card, describeAnswer(answer), { isRefused: false });
  card.classList.toggle("done", hasLabel || answer === UNSURE);
}

function isRefused(card) {
  return card.classList.contains("refused");
}

function describeAnswer(answer) {
  if (answer === UNSURE) {
    return "Cannot tell";
  }
  if (answer.length === 0) {
    return "";
  }

  const names = answer.map(displayName).join(", ");
  if (isClassification && !isModelClass(answer[0])) {
    return `Saved as a new class: ${names}`;
  }
  return `Saved: ${names}`;
}

/** Set a card's status line. That ends any offer to add a refused name as a class. */
function showStatus(card, text, { isRefused }) {
  card.querySelector(".status").textContent = text;
  card.classList.toggle("refused", isRefused);
  delete card.dataset.offered;
}

/** Update each section's count of labels, and the list of classes that the fields suggest. */
function showProgress() {
  let warning = "";
  if (unstoredAnswers.size > 0) {
    warning = " This browser cannot keep them: download before you leave.";
  }

  for (const section of document.querySelectorAll("section")) {
    const cards = cardsIn(section);
    const labelledCount = cards.filter(isLabelled).length;
    const refusedRows = cards.filter(isRefused).map(card => card.dataset.cell);
    let text = `${labelledCount} of ${cards.length} labelled.${warning}`;
    if (refusedRows.length > 0) {
      text += ` Not saved: what you typed for ${refusedRows.join(", ")}.`;
    }

    const progress = section.querySelector(".progress");
    progress.textContent = text;
    progress.classList.toggle("refused", refusedRows.length > 0);
  }

  const options = allClassLabels().map(label => new Option(displayName(label)));
  document.getElementById("classes").replaceChildren(...options);
}

// Downloading

/** Have the browser save the labels of a button's section as a CSV file. */
function downloadLabels(button) {
  // In some browsers a click leaves the focus in a field, whose text is then not yet saved.
  button.focus({ preventScroll: true });

  // The earlier labels go in the file for the next fit, and not in that of the random sample.
  const earlierLines = button.id === "download" ? state.rest : [];
  const labelledCards = cardsIn(button.closest("section")).filter(isLabelled);
  const lines = [state.headers, ...earlierLines, ...labelledCards.map(csvCells)];
  const text = lines.map(formatCsvLine).join("");

  // The byte order mark tells a spreadsheet that the file is UTF-8.
  const file = new Blob(["\ufeff", text], { type: "text/csv" });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(file);
  link.download = button.dataset.file;
  link.click();
}

/** Return the cells of a labelled card's line, in the order of state.headers. */
function csvCells(card) {
  const labels = answerOf(card).map(label => csvSpellingOfClass.get(label) ?? label);
  return [card.dataset.cell, ...labels, card.dataset.chosen, card.dataset.mark];
}

function formatCsvLine(cells) {
  const quotedCells = cells.map(cell => `"${String(cell).replaceAll('"', '""')}"`);
  return quotedCells.join(",") + "\r\n";
}

// Finding elements

function cardsIn(element) {
  return [...element.querySelectorAll(".question")];
}

function fieldsOf(card) {
  return [...card.querySelectorAll("input")];
}
