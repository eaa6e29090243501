// The run holds all state, and this page shows it. Text only ever enters the page as text.

const RETRY_MILLISECONDS = 1000;
// The second half of a double click must not send the round that the first half has brought up.
const SETTLING_MILLISECONDS = 400;
const TRIAL_SEEDS = 4;
const UNREACHABLE = "The run does not answer. All that you sent is saved, and a resumed run prints a new address.";

const element = (id) => document.getElementById(id);
const tiles = () => [...element("grid").querySelectorAll(".picture")];
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

let state = { version: -1 };
let refusal = "";
let isReachable = true;
let requests = Promise.resolve();
let openedAt = 0;
let clicks = []; // the rows that were toggled in this tab, for undoing
let enlargedRow = 0;
const unconfirmed = new Map(); // hearts by row, which show before the run has answered

// Building

function make(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function picture(kind, number, row) {
  const source = `pictures/${kind}/${number}/${row}.png`;
  const image = make("img", { alt: "", loading: kind === "rated" ? "lazy" : "eager", src: source });
  image.onerror = () => setTimeout(() => image.isConnected && (image.src = source), RETRY_MILLISECONDS);
  return image;
}

// Children are made anew only when their key changes, so that focus and loaded pictures stay.
function fill(parent, key, build) {
  const text = JSON.stringify(key);
  if (parent.dataset.key === text) return false;
  parent.dataset.key = text;
  parent.replaceChildren(...build());
  return true;
}

function strip(title, images) {
  const gaps = Array.from({ length: TRIAL_SEEDS - images.length }, () => make("span"));
  return [make("h3", {}, title), make("div", { className: "four" }, ...images, ...gaps)];
}

// Talking to the run

async function post(path, body) {
  const reply = await fetch(path, { method: "POST", body });
  if (!reply.ok) throw new Error(reply.status === 413 ? "It is too large for the run, or for its proxy." : await reply.text());
  take(await reply.json());
}

// Actions go out one after the other, so that a send comes after the hearts before it.
function act(name, values = {}) {
  requests = requests.then(async () => {
    try {
      await post(`actions/${name}`, JSON.stringify(values));
      refusal = "";
    } catch (error) {
      refusal = error instanceof TypeError ? "" : error.message;
      isReachable = !(error instanceof TypeError);
    }
    show();
  });
  return requests;
}

async function follow() {
  while (!state.ending) {
    try {
      const reply = await fetch(`state?seen=${isReachable ? state.version : ""}`);
      const next = await reply.json();
      isReachable = true;
      take(next);
    } catch {
      isReachable = false;
      show();
      await new Promise((resume) => setTimeout(resume, RETRY_MILLISECONDS));
    }
  }
}

function take(next) {
  if (next.version >= state.version) state = next;
  show();
}

// The open round

const isLiked = (row) => unconfirmed.get(row)?.liked ?? state.draft.hearts.includes(row);
const heartCount = () => state.draft?.prompts.filter((_, row) => isLiked(row)).length ?? 0;

async function toggle(row, isUndo = false) {
  const wish = { liked: !isLiked(row) };
  if (!isUndo) clicks.push(row);
  unconfirmed.set(row, wish);
  show();
  await act("heart", { number: state.draft.number, row, ...wish });
  if (unconfirmed.get(row) === wish) unconfirmed.delete(row);
  show();
}

function send(skip) {
  if (performance.now() - openedAt > SETTLING_MILLISECONDS) act("send", { number: state.draft.number, skip });
}

function enlarge(row) {
  enlargedRow = row;
  element("enlarged").querySelector("img").src = `pictures/open/${state.draft.number}/${row}.png`;
  element("enlarged").querySelector("p").textContent = state.draft.prompts[row];
  element("enlarged").showModal();
  show();
}

function tile(prompt, row, prompts) {
  const ariaLabel = `Picture ${row + 1}${prompt ? `: ${prompt}` : ""}`;
  const button = make("button", { className: "picture", disabled: true, ariaLabel, onclick: () => toggle(row) });
  const corner = { className: "corner", tabIndex: -1, ariaLabel: `Enlarge picture ${row + 1}`, onclick: () => enlarge(row) };
  const caption = new Set(prompts).size > 1 ? [make("figcaption", {}, prompt)] : [];
  return make("figure", { title: prompt }, button, make("button", corner, "⤢"), ...caption);
}

function showRound() {
  const { draft } = state;
  if (fill(element("grid"), draft?.number ?? null, () => draft?.prompts.map(tile) ?? [])) {
    element("enlarged").close();
    unconfirmed.clear();
    clicks = [];
    openedAt = performance.now();
    if (element("rating").getBoundingClientRect().top < 0 && isInView(element("actions"))) scrollTo(0, 0);
  }
  element("empty").hidden = Boolean(draft);
  element("empty").textContent = state.prompt_count ? `${state.status}…` : "Type above what the model should draw.";
  element("actions").hidden = element("advice").hidden = !state.prompt_count && !draft;
  element("advice").textContent = state.advice;
  tiles().forEach((button, row) => {
    if (draft.drawn.includes(row) && button.disabled) {
      button.append(picture("open", draft.number, row));
      button.disabled = false;
    }
    button.nextSibling.hidden = button.disabled;
    button.ariaPressed = isLiked(row);
  });
  const hearts = heartCount();
  element("send").textContent = hearts ? `Send ${hearts} liked` : "Send with none liked";
  element("send").disabled = !draft || draft.drawn.length < draft.prompts.length;
  element("skip").disabled = !draft || hearts > 0;
  element("undo").disabled = !clicks.length;
  element("like-enlarged").textContent = draft && isLiked(enlargedRow) ? "Unlike" : "Like";
}

function isInView(part) {
  const { top, bottom } = part.getBoundingClientRect();
  return top < innerHeight && bottom > 0;
}

// The other parts

function showPrompts() {
  const { prompts, takes_prompts: takesPrompts } = state;
  element("prompt-form").hidden = element("trial-prompt").hidden = !state.reads_text;
  element("prompt").hidden = element("add-prompt").hidden = !takesPrompts;
  element("trial-prompt").placeholder = prompts[0] ?? "Any prompt";
  const chip = (text) => {
    const remove = make("button", { type: "button", ariaLabel: `Remove ${text}` }, "×");
    remove.onclick = () => act("remove_prompt", { text });
    return make("li", { title: text }, make("span", {}, text), remove);
  };
  const isFileRead = prompts.some(Boolean); // until the model has loaded, the only prompt is the empty one
  const summary = () => (isFileRead ? [make("li", {}, `${plural(state.prompt_count, "prompt")} from the config's file`)] : []);
  fill(element("prompts"), [prompts, takesPrompts], takesPrompts ? () => prompts.map(chip) : summary);
}

function showTrial() {
  const { trial, strength } = state;
  const dial = element("strength");
  dial.max = Math.max(dial.max, strength);
  if (dial.dataset.known !== String(strength)) dial.value = dial.dataset.known = element("strength-value").value = strength;
  const images = (keys) => keys.map((key) => picture("trial", key, 0));
  fill(element("trial"), [trial, strength, state.has_taste], () => {
    if (!trial) return [make("p", {}, "See the same seeds with no steering and at this strength.")];
    const plain = strip("No steering", images(trial.plain));
    if (!state.has_taste) return [...plain, make("p", {}, "Steering starts once there is something to learn from.")];
    const steered = trial.strength === strength ? trial.steered : [];
    return [...plain, ...strip(`At strength ${strength}`, images(steered))];
  });
}

function timeLeft(seconds) {
  if (seconds === null) return "";
  return seconds < 90 ? ` About ${5 * Math.ceil(seconds / 5)} seconds are left.` : ` About ${Math.round(seconds / 60)} minutes are left.`;
}

function makingText() {
  const { making } = state;
  if (making?.total === null) return "Reading your ratings, and looking at the starting model.";
  if (making && making.step === making.total) return "Checking and saving the result.";
  if (making) return `Update ${making.step} of ${making.total}.${timeLeft(making.seconds_left)}`;
  if (state.lacks_taste) return "First send a round in which you like some pictures and not others, or bring examples.";
  if (!state.has_taste) return "Your ratings have yet to be read.";
  return heartCount() ? "The hearts of the open round count only once you send it." : "";
}

function loraCard({ number, strength, ratings, file, prompts }, place) {
  const title = `LoRA ${number}, from ${plural(ratings, "rating")}${strength ? ` at strength ${strength}` : ""}`;
  const name = `${state.name}-${number}.safetensors`;
  const download = make("a", { className: "download", href: `loras/${number}`, download: name }, `Download ${name}`);
  const kinds = { start: "No steering", guide: "What the guide drew", lora: "What the LoRA draws" };
  const strips = Object.entries(kinds).flatMap(([kind, label]) => strip(label, prompts.map((_, row) => picture(kind, number, row))));
  const compared = make("details", { open: place === 0, hidden: !prompts.length }, make("summary", {}, "Compare"), ...strips);
  const kept = make("p", {}, `It is kept in ${state.folder}/loras/${number}.`);
  return make("article", {}, make("strong", {}, title), file ? download : "", kept, compared);
}

function showLoras() {
  const { making } = state;
  element("make").textContent = `Make ${state.loras.length ? "another" : "the"} LoRA at strength ${state.strength}`;
  element("make").disabled = !state.has_taste;
  element("make").hidden = Boolean(making);
  element("progress").hidden = !making;
  if (making?.total) element("progress").value = making.step / (making.total + 1);
  else element("progress").removeAttribute("value");
  element("making").textContent = makingText();
  fill(element("loras"), state.loras, () => [...state.loras].reverse().map(loraCard));
}

function storedTile(number, row, label, ...extras) {
  const button = make("button", { className: "picture", ariaLabel: label }, picture("rated", number, row));
  Object.assign(button.dataset, { number, row });
  button.onclick = () => act("change", { number, row, liked: button.ariaPressed !== "true" });
  return make("figure", {}, button, ...extras);
}

function markStored(parent, rounds) {
  const likes = new Map(rounds.map(({ number, liked }) => [String(number), liked]));
  for (const button of parent.querySelectorAll(".picture")) {
    button.ariaPressed = likes.get(button.dataset.number)[button.dataset.row];
  }
}

function showExamples() {
  const used = state.examples.filter(({ liked }) => liked[0] !== null);
  element("example-limit").textContent = state.example_bytes / 2 ** 20;
  const exampleTile = ({ number }, place) => {
    const remove = make("button", { className: "corner", ariaLabel: `Leave out example ${place + 1}` }, "×");
    remove.onclick = () => act("change", { number, row: 0, liked: null });
    return storedTile(number, 0, `Example ${place + 1}`, remove);
  };
  fill(element("example-grid"), used.map(({ number }) => number), () => used.map(exampleTile));
  markStored(element("example-grid"), used);
}

async function addExamples(input, liked) {
  const files = [...input.files];
  input.value = "";
  element("refused").replaceChildren();
  for (const file of files) {
    try {
      if (file.size > state.example_bytes) throw new Error(`It is over the limit of ${state.example_bytes / 2 ** 20} MB.`);
      await post(`examples?${new URLSearchParams({ name: file.name, liked })}`, file);
    } catch (error) {
      element("refused").append(make("li", {}, error.message.startsWith(file.name) ? error.message : `${file.name}: ${error.message}`));
    }
  }
}

function showHistory() {
  const { rounds } = state;
  const counts = rounds.map(({ liked }) => [liked.filter(Boolean).length, liked.length]);
  const total = (column) => counts.reduce((sum, count) => sum + count[column], 0);
  fill(element("shares"), counts, () =>
    counts.map(([liked, size], place) => {
      const bar = make("span", { title: `Round ${place + 1}: ${liked} of ${size}` });
      bar.style.height = `${(100 * liked) / size}%`;
      return bar;
    }),
  );
  element("tally").textContent = rounds.length
    ? `You liked ${total(0)} of ${total(1)} pictures, and ${counts.at(-1)[0]} in the last round.`
    : "No round has been sent yet.";
  element("earlier").hidden = !rounds.length;
  if (!element("earlier").open) return;
  const sheet = ({ number, liked }, place) => {
    const own = liked.map((_, row) => storedTile(number, row, `Round ${place + 1}, picture ${row + 1}`));
    return make("div", {}, make("h3", {}, `Round ${place + 1}`), make("div", { className: "small" }, ...own));
  };
  fill(element("rounds"), rounds.length, () => rounds.map(sheet).reverse());
  markStored(element("rounds"), rounds);
}

function notice() {
  if (!state.ending) return [state.status ?? "Connecting", "The page opens in a moment."];
  if (!state.folder) return ["The run has ended", state.ending];
  const kept = state.loras.map(({ number }) => `LoRA ${number} is in ${state.folder}/loras/${number}.`);
  const resume = `Every rating is saved. To go on, resume the run in ${state.folder}, which prints a new address.`;
  return [state.is_done ? "Done" : "The run has stopped", [state.ending, ...kept, resume].join("\n")];
}

function show() {
  const isOpen = Boolean(state.folder) && !state.ending;
  const problem = state.ending ? "" : isReachable ? refusal || state.problem : UNREACHABLE;
  document.title = element("title").textContent = `Steering ${state.name ?? ""}`;
  element("status").textContent = state.ending ? "" : !isReachable ? "Not connected" : state.is_done ? "Ending" : state.status;
  element("problem").hidden = !problem;
  element("problem").textContent = problem ?? "";
  element("main").hidden = element("done").hidden = element("jumps").hidden = !isOpen;
  element("notice").hidden = isOpen;
  if (isOpen) {
    for (const showPart of [showPrompts, showRound, showTrial, showLoras, showExamples, showHistory]) showPart();
    return;
  }
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  [element("notice").querySelector("h2").textContent, element("notice").querySelector("p").textContent] = notice();
}

// Input

function askToLeave() {
  const unused = state.rating_count - (state.loras.at(-1)?.ratings ?? 0);
  if (state.making || unused <= 0) return act("finish");
  const missing = state.loras.length ? `Your last ${plural(unused, "rating")} are in no LoRA.` : "You have made no LoRA yet.";
  element("leaving").querySelector("p").textContent = `${missing} Your ratings are saved, and you can resume the run later.`;
  element("leaving").showModal();
}

function move(step) {
  const from = tiles().indexOf(document.activeElement);
  (from < 0 ? tiles().find((button) => !button.disabled) : tiles()[from + step])?.focus();
}

function onKey(event) {
  const focused = document.activeElement;
  const isTaken = event.ctrlKey || event.metaKey || event.altKey || focused.tagName === "INPUT" || element("leaving").open;
  if (isTaken || !state.draft || state.ending) return;
  const key = event.key.toLowerCase();
  const row = tiles().indexOf(focused);
  const columns = getComputedStyle(element("grid")).gridTemplateColumns.split(" ").length;
  const steps = { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns };
  const isInTheRound = row >= 0 || focused === document.body;
  if (element("enlarged").open) {
    if (key !== "e") return;
    element("enlarged").close();
  } else if (key in steps && isInTheRound) move(steps[key]);
  else if (key === "e" && row >= 0) enlarge(row);
  else if (key === "u") element("undo").click();
  else if (key === "enter" && isInTheRound) event.repeat || element("send").click();
  else return;
  event.preventDefault();
}

function onSubmit(id, handle) {
  element(id).onsubmit = (event) => {
    event.preventDefault();
    handle();
  };
}

onSubmit("prompt-form", () => {
  act("add_prompt", { text: element("prompt").value });
  element("prompt").value = "";
});
onSubmit("trial-form", () => act("try_prompt", { text: element("trial-prompt").value || (state.prompts[0] ?? "") }));
element("strength").oninput = () => (element("strength-value").value = element("strength").value);
element("strength").onchange = () => act("turn_dial", { strength: element("strength").valueAsNumber });
element("send").onclick = () => send(false);
element("skip").onclick = () => send(true);
element("undo").onclick = () => toggle(clicks.pop(), true);
element("make").onclick = () => act("make_lora");
element("done").onclick = askToLeave;
element("leave").onclick = () => act("finish");
element("earlier").ontoggle = show;
element("liked-files").onchange = (event) => addExamples(event.target, true);
element("disliked-files").onchange = (event) => addExamples(event.target, false);
element("like-enlarged").onclick = () => toggle(enlargedRow);
element("close-enlarged").onclick = () => element("enlarged").close();
element("enlarged").onclick = (event) => event.target === element("enlarged") && element("enlarged").close();
element("enlarged").onclose = () => tiles()[enlargedRow]?.focus();
// A button that the mouse has pressed must not keep the focus, or Enter would press it again and not send.
addEventListener("click", (event) => event.detail && event.target.matches("#main button:not(#grid .picture)") && event.target.blur());
// A file that is dropped beside its place would replace the page.
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.target.type === "file" || event.preventDefault());
addEventListener("keydown", onKey);
follow();
