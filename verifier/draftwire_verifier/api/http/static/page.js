// The chat page. Text goes into text nodes or through markdown.js; the content security policy forbids every other way.

import { NeedsToken, emptyAnswer, generate, listModels, setToken } from "./api.js";
import { renderMarkdown } from "./markdown.js";
import * as storage from "./storage.js";

const $ = (selector, within = document) => within.querySelector(selector);
const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);
const randomNumber = () => crypto.getRandomValues(new Uint32Array(1))[0];

let chat = null; // { id, turns }, where a turn is { question, settings, answer }
let models = [];
let running = null; // the AbortController of the request in flight

function lock(locked) {
  const changed = $("#unlock").hidden === locked;
  $("#unlock").hidden = !locked;
  $("#composer").hidden = locked;
  if (changed) $(locked ? "#token" : "#message").focus();
}

function complain(error) {
  if (error.name === "AbortError") return;
  if (error instanceof NeedsToken) lock(true);
  $("#problem").textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
}

async function connect() {
  try {
    models = await listModels();
    const chosen = storage.loadSettings().model;
    $("#model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
    $("#problem").textContent = "";
    lock(false);
  } catch (error) {
    complain(error);
    if ($("#unlock").hidden) setTimeout(connect, 2000); // it may still be loading its model
  }
}

// Shows a bar with this text, or with no text hides it. Without `value` the bar has no end.
function showBar(text, value) {
  $("#reading").hidden = !text;
  $("#reading span").textContent = text ?? "";
  if (value === undefined) $("#reading progress").removeAttribute("value");
  else $("#reading progress").value = value;
}

function showPromptProgress(read) {
  const isShown = !$("#reading").hidden && $("#reading progress").hasAttribute("value");
  if (!read || (!isShown && read.time_left_ms < 1000)) return showBar();
  const left = Math.ceil(read.time_left_ms / 1000);
  const time = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`;
  showBar(`Read ${read.processed} of ${read.total} tokens, ${read.cache} reused, ${time} left`, read.processed / read.total);
}

function measure(speed, { speculation: { rounds, accepted }, timings }) {
  $("#speed").textContent = speed ? speed.toFixed(1) : "–";
  $("#length").textContent = rounds ? (1 + accepted / rounds).toFixed(2) : "–";
  $("#handoff").textContent = timings.handoff_rounds ? `${((1000 * timings.handoff_seconds) / timings.handoff_rounds).toFixed(2)} ms` : "–";
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const scroller = $("#scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

async function exclusively(work) {
  if (running) return;
  running = new AbortController();
  document.body.classList.add("running");
  $("#send").textContent = "Stop";
  $("#problem").textContent = $("#status").textContent = "";
  await work().catch(complain);
  running = null;
  document.body.classList.remove("running");
  showBar();
  $("#send").textContent = "Send";
  models = await listModels().catch(() => models);
}

// Returns the request for a turn, after the turns before it.
function requestBody(earlier, { question, settings: { system, ...settings } }) {
  const history = earlier.flatMap(({ question, answer }) => [
    { role: "user", content: question },
    { role: "assistant", content: answer.text, reasoning: answer.reasoning },
  ]);
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, { role: "user", content: question }];
  return { ...settings, messages };
}

async function stream(body, answer, onRound) {
  if (models.some(({ id, loaded }) => id === body.model && !loaded)) showBar(`Loading ${body.model}`);
  for await (const { round, prompt_progress: read } of generate(body, answer, running.signal)) {
    showPromptProgress(read);
    if (round) onRound(round);
  }
}

// Asks a question in place of the turns from `index` on. If no answer comes, they stay.
async function ask(question, index = chat.turns.length) {
  const settings = {
    model: $("#model").value,
    system: $("#system").value.trim(),
    temperature: $("#temperature").valueAsNumber,
    max_tokens: $("#most").valueAsNumber,
    seed: randomNumber(), // the server's own would not fit a JavaScript number
  };
  const [asked, earlier] = [chat, chat.turns.slice(0, index)];
  const turn = { question, settings, answer: emptyAnswer() };
  const view = turnView(turn, index);
  $("#chat").replaceChildren(...[...$("#chat").children].slice(0, index), view);
  view.scrollIntoView({ block: "end" });
  view.ariaBusy = true;
  const keep = () => {
    if (!turn.answer.tokens || asked.isDeleted) return;
    asked.turns = [...earlier, turn];
    storage.saveChat(asked);
  };
  addEventListener("pagehide", keep);
  let frame = 0;
  try {
    await stream(requestBody(earlier, turn), turn.answer, (round) => {
      measure(turn.answer.speed, round);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => following(() => drawAnswer(view, turn.answer)));
    });
  } finally {
    removeEventListener("pagehide", keep);
    cancelAnimationFrame(frame);
    view.ariaBusy = false;
    if (turn.answer.tokens) {
      following(() => drawFinished(view, turn));
      $("#status").textContent = turn.answer.text;
    } else if (asked === chat) {
      if (question !== chat.turns[index]?.question) $("#message").value ||= question; // so that it can be sent again
      drawChat();
    }
    keep();
  }
}

function drawAnswer(view, { text, reasoning, marks }) {
  $(".reasoning", view).hidden = !reasoning;
  $(".reasoning div", view).replaceChildren(renderMarkdown(reasoning, marks.reasoning));
  $(".text", view).replaceChildren(renderMarkdown(text, marks.text));
}

function drawFinished(view, { settings, answer }) {
  drawAnswer(view, answer);
  for (const block of view.querySelectorAll("pre")) {
    const button = block.appendChild(fromTemplate("#copy-code"));
    button.onclick = () => copy(block.textContent, button);
  }
  const facts = [settings.model, `${answer.tokens} tokens`, `${Math.round((100 * answer.accepted) / answer.tokens)}% from drafts`];
  if (answer.speed) facts.push(`${answer.speed.toFixed(1)} tokens/s`);
  if (answer.finish !== "stop") facts.push(answer.finish ? "cut at the token limit" : "stopped");
  $(".facts span", view).textContent = facts.join(" · ");
  $(".facts", view).hidden = false;
  $(".rerun", view).hidden = !answer.finish;
}

// The clipboard API is missing on a page that comes over plain HTTP from another machine, and this works there too.
function copy(text, button) {
  const field = Object.assign(document.createElement("textarea"), { value: text, className: "unseen" });
  document.body.append(field);
  field.select();
  document.execCommand("copy");
  field.remove();
  button.focus();
  button.classList.add("done");
  setTimeout(() => button.classList.remove("done"), 1500);
}

function turnView(turn, index) {
  const view = fromTemplate("#turn");
  const editor = $(".editor", view);
  const showEditor = (shown) => {
    editor.hidden = !shown;
    $(".asked", view).hidden = shown;
    $(shown ? "textarea" : ".edit", view).focus();
  };
  $(".question", view).textContent = $("textarea", editor).value = turn.question;
  $(".edit", view).onclick = () => showEditor(true);
  $(".cancel", view).onclick = () => showEditor(false);
  $("textarea", editor).onkeydown = submitOnEnter;
  editor.onsubmit = (event) => {
    event.preventDefault();
    exclusively(() => ask($("textarea", editor).value, index));
    $("#message").focus();
  };
  $(".copy", view).onclick = (event) => copy(turn.answer.text, event.target);
  $(".regenerate", view).onclick = () => exclusively(() => ask(turn.question, index));
  $(".rerun", view).onclick = () => exclusively(() => race(view, requestBody(chat.turns.slice(0, index), turn), turn.answer));
  return view;
}

function drawChat() {
  const views = chat.turns.map(turnView);
  views.forEach((view, index) => drawFinished(view, chat.turns[index]));
  $("#chat").replaceChildren(...views);
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
}

async function race(view, body, drafted) {
  const [plain, verdict, other] = [emptyAnswer(), $(".verdict", view), $(".other", view)];
  const say = (text, kind = "") => Object.assign(verdict, { textContent: text, className: `verdict ${kind}` });
  const draw = () => {
    for (const [name, { speed }] of Object.entries({ drafted, plain })) {
      $(`.${name} b`, view).style.width = `${(100 * speed) / (Math.max(drafted.speed, plain.speed) || 1)}%`;
      $(`.${name} output`, view).textContent = speed ? `${speed.toFixed(1)} tokens/s` : "–";
    }
    say(`Running without drafts: ${plain.tokens} of ${drafted.tokens} tokens`);
  };
  $(".race", view).hidden = false;
  other.hidden = true;
  draw();
  view.scrollIntoView({ block: "end" });
  try {
    await stream({ ...body, max_draft_tokens: 0 }, plain, draw);
  } catch (error) {
    say("Stopped before the end.");
    throw error;
  }
  if (plain.text === drafted.text && plain.reasoning === drafted.reasoning) {
    const ratio = plain.speed && drafted.accepted ? ` Drafts ran at ${(drafted.speed / plain.speed).toFixed(2)}× the speed.` : "";
    say(`✓ The text is identical.${ratio}`, "same");
  } else {
    say("The text differs. A backend that is not exact can do that at a near-tie. Without drafts it was:", "different");
    Object.assign(other, { hidden: false, textContent: plain.text });
  }
  $("#status").textContent = verdict.textContent;
}

// Opens a saved chat, or a new one. The address names it, so that a reload comes back to it.
function openChat(id) {
  running?.abort();
  chat = storage.loadChat(id) ?? { id: `${Date.now()}-${randomNumber()}`, turns: [] };
  history.replaceState(null, "", `#${chat.id}`);
  for (const meter of document.querySelectorAll("dd")) meter.textContent = "–";
  drawChat();
  $("#message").focus();
}

function deleteChats(ids) {
  ids.forEach(storage.deleteChat);
  if (ids.includes(chat.id)) {
    chat.isDeleted = true;
    openChat();
  }
  drawSavedChats();
}

function drawSavedChats() {
  const rows = storage.listChats().map(({ id, turns }) => {
    const row = fromTemplate("#saved-chat");
    $(".open", row).textContent = turns[0].question.slice(0, 200);
    $(".open", row).onclick = () => {
      $("#saved").close();
      openChat(id);
    };
    $(".delete", row).onclick = () => deleteChats([id]);
    return row;
  });
  $("#saved ul").replaceChildren(...rows);
  $("#delete-all").hidden = !rows.length;
}

function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) event.target.form.requestSubmit();
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const question = $("#message").value;
  if (running) return running.abort();
  if (!question.trim()) return;
  $("#message").value = "";
  exclusively(() => ask(question));
};
$("#message").onkeydown = submitOnEnter;
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  setToken($("#token").value.trim());
  $("#token").value = "";
  connect();
};
$("#clear").onclick = () => openChat();
$("#chats").onclick = () => {
  drawSavedChats();
  $("#saved").showModal();
};
$("#delete-all").onclick = () => {
  if (confirm("Delete every chat from this browser?")) deleteChats(storage.listChats().map(({ id }) => id));
};
for (const example of $("#examples").children) {
  example.onclick = () => {
    $("#message").focus();
    exclusively(() => ask(example.textContent));
  };
}
for (const field of document.querySelectorAll("#model, #settings input, #settings textarea")) {
  field.value = storage.loadSettings()[field.id] ?? field.value;
  field.oninput = field.onchange = () => storage.saveSetting(field.id, field.value);
}
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
openChat(location.hash.slice(1));
connect();
