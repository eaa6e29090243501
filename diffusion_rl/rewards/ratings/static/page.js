// The run holds all state, and the page asks for it. Only the clicks of a round that is not sent yet are kept here.

const POLL_MILLISECONDS = 600;
// The second half of a double click must not send the round that the first half has brought up.
const SETTLING_MILLISECONDS = 500;
const PHASES = {
  drawing: "Drawing new pictures",
  training: "Learning from your ratings",
  waiting: "Waiting for you",
  finishing: "Finishing",
  finished: "Finished",
  failed: "Stopped",
  unreachable: "Not connected",
};

const element = (id) => document.getElementById(id);
const pictures = () => [...document.querySelectorAll(".picture")];

let state = null;
let round = null;
let clicks = []; // rows in the order in which they were toggled, so that undoing drops the last
let shownAt = 0;
let isSending = false;
let latestRequest = 0;
let enlargedRow = 0;

function likedRows() {
  const liked = new Set();
  for (const row of clicks) {
    if (!liked.delete(row)) liked.add(row);
  }
  return [...liked];
}

const draftKey = () => `${location.pathname}${round.number}`;

function setClicks(rows) {
  clicks = rows;
  localStorage.setItem(draftKey(), JSON.stringify(clicks));
  showRound();
}

const toggle = (row) => setClicks([...clicks, row]);
const undo = () => setClicks(clicks.slice(0, -1));

function enlarge(row) {
  enlargedRow = row;
  const dialog = element("enlarged");
  dialog.querySelector("img").src = `rounds/${round.number}/${row}.png`;
  dialog.querySelector("p").textContent = round.prompts[row];
  dialog.showModal();
  showRound();
}

function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function tile(prompt, row) {
  const name = `Picture ${row + 1}${prompt ? `: ${prompt}` : ""}`;
  const picture = make("button", { className: "picture", disabled: true, ariaLabel: name });
  picture.onclick = (event) => event.detail < 2 && toggle(row);
  const magnifier = make("button", { className: "enlarge", tabIndex: -1, ariaLabel: `Enlarge picture ${row + 1}` }, "⤢");
  magnifier.onclick = () => enlarge(row);
  return make("figure", {}, picture, magnifier, make("figcaption", { title: prompt }, prompt));
}

function openRound(next) {
  const isNew = next?.number !== round?.number;
  round = next;
  if (!isNew) return;
  element("enlarged").close();
  element("grid").replaceChildren(...(round?.prompts ?? []).map(tile));
  clicks = round ? JSON.parse(localStorage.getItem(draftKey()) ?? "[]") : [];
  shownAt = performance.now();
  scrollTo(0, 0);
}

function showRound() {
  element("actions").hidden = !round;
  if (!round) return;
  const liked = likedRows();
  pictures().forEach((picture, row) => {
    if (row < round.drawn && picture.disabled) {
      picture.append(make("img", { src: `rounds/${round.number}/${row}.png`, alt: "" }));
      picture.disabled = false;
    }
    picture.nextSibling.hidden = picture.disabled;
    picture.setAttribute("aria-pressed", liked.includes(row));
  });
  element("send").textContent = liked.length ? `Send ${liked.length} liked` : "Send with none liked";
  element("send").disabled = isSending || round.drawn < round.prompts.length;
  element("skip").disabled = isSending;
  element("undo").disabled = !clicks.length;
  element("like-enlarged").textContent = liked.includes(enlargedRow) ? "Unlike" : "Like";
}

function notice() {
  switch (state.phase) {
    case "finished":
      return ["Your model is ready", state.message];
    case "failed":
      return ["The run has stopped", `${state.message}\nEvery round that you sent is saved.`];
    case "unreachable":
      return ["The run does not answer", "Every round that you sent is saved. A resumed run prints a new address."];
    case "finishing":
      return ["Finishing", "It learns what is left from your ratings, and then exports the model."];
    default:
      return ["The next pictures are on their way", "They appear here as they are drawn."];
  }
}

function showStanding() {
  const total = (key) => state.sent.reduce((sum, sent) => sum + sent[key], 0);
  const bars = state.sent.map(({ liked, size }, index) => {
    const bar = make("span", { title: `Round ${index + 1}: ${liked} of ${size}` });
    bar.style.height = `${(100 * liked) / size}%`;
    return bar;
  });
  element("shares").replaceChildren(...bars);
  element("tally").textContent = bars.length
    ? `You liked ${total("liked")} of ${total("size")} pictures, and ${state.sent.at(-1).liked} in the last round.`
    : "No round has been sent yet.";
  element("agreement").textContent =
    state.agreement === null
      ? `It starts to learn once you have seen ${state.first_ratings} pictures, and liked some of one prompt but not all.`
      : `Shown one picture that you liked and one that you did not, it picks yours ${Math.round(100 * state.agreement)}% of the time. Guessing gives 50%.`;

  element("previews").hidden = state.preview_step === null;
  const title = `Now, after ${state.preview_step} updates`;
  if (state.preview_step !== null && element("now-title").textContent !== title) {
    element("now-title").textContent = title;
    element("before").src = "previews/0.png";
    element("now").src = `previews/${state.preview_step}.png`;
  }
  element("now").hidden = element("now-title").hidden = !state.preview_step;
  element("finish").hidden = !takesRatings();
  element("finish").disabled = !total("liked");
}

const takesRatings = () => ["drawing", "training", "waiting"].includes(state.phase);
const hasEnded = () => ["finished", "failed"].includes(state?.phase);

function show(next) {
  state = next;
  element("phase").textContent = PHASES[state.phase];
  openRound(takesRatings() ? state.round : null);
  showRound();
  const [title, text] = notice();
  element("notice").hidden = Boolean(round);
  element("notice").querySelector("h2").textContent = title;
  element("notice").querySelector("p").textContent = text;
  showStanding();
}

function showProblem(text) {
  element("problem").hidden = !text;
  element("problem").textContent = text;
}

// A reply is dropped if a later request has been made, so that a round that was sent never comes back.
async function ask(path, options) {
  const number = ++latestRequest;
  const reply = await fetch(path, options);
  if (!reply.ok) throw new Error(await reply.text());
  const next = await reply.json();
  if (number === latestRequest) show(next);
}

async function post(path, body) {
  isSending = true;
  showRound();
  try {
    await ask(path, { method: "POST", body: JSON.stringify(body) });
    showProblem("");
    return true;
  } catch (error) {
    showProblem(error instanceof TypeError ? "The run does not answer, so that was not saved." : error.message);
    return false;
  } finally {
    isSending = false;
    showRound();
  }
}

async function send(liked) {
  if (isSending || performance.now() - shownAt < SETTLING_MILLISECONDS) return;
  const key = draftKey();
  if (await post(`rounds/${round.number}`, { liked })) localStorage.removeItem(key);
}

async function finish() {
  const hasUnsentLikes = round && likedRows().length && !element("send").disabled;
  if (hasUnsentLikes && !(await post(`rounds/${round.number}`, { liked: likedRows() }))) return;
  await post("finish", {});
}

function move(step) {
  const drawn = pictures().filter((picture) => !picture.disabled);
  const from = drawn.indexOf(document.activeElement);
  drawn[from < 0 ? 0 : from + step]?.focus();
}

function onKey(event) {
  if (!round || event.ctrlKey || event.metaKey || event.altKey || element("enlarged").open) return;
  const row = pictures().indexOf(document.activeElement);
  const columns = getComputedStyle(element("grid")).gridTemplateColumns.split(" ").length;
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  const isOnAnotherButton = row < 0 && document.activeElement.tagName === "BUTTON";
  if (event.key in steps) move(steps[event.key]);
  else if (event.key === "e" && row >= 0) enlarge(row);
  else if (event.key === "u") undo();
  else if (event.key === "Enter" && !isOnAnotherButton) event.repeat || element("send").click();
  else return;
  event.preventDefault();
}

async function poll() {
  try {
    if (!isSending) await ask("state");
  } catch {
    if (!hasEnded()) show({ sent: [], agreement: null, preview_step: null, ...state, phase: "unreachable" });
  }
  if (!hasEnded()) setTimeout(poll, POLL_MILLISECONDS);
}

element("send").onclick = () => send(likedRows());
element("skip").onclick = () => send(null);
element("undo").onclick = undo;
element("finish").onclick = finish;
element("like-enlarged").onclick = () => toggle(enlargedRow);
addEventListener("keydown", onKey);
addEventListener("storage", (event) => {
  if (!round || event.key !== draftKey() || event.newValue === null) return;
  clicks = JSON.parse(event.newValue); // another tab has clicked in this round
  showRound();
});
poll();
