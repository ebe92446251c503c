// Text from the model or the user goes into text nodes only. The content security policy forbids every other way.

const $ = (selector, within = document) => within.querySelector(selector);

let token = sessionStorage.getItem("token") ?? "";
let messages = [];
let running = null; // the AbortController of the request in flight

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", "X-Requested-With": "draftwire", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    lock(true);
    throw new Error(token ? "The server refused that token." : "");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

function lock(locked) {
  const changed = $("#unlock").hidden === locked;
  $("#unlock").hidden = !locked;
  $("#composer").hidden = locked;
  if (changed) $(locked ? "#token" : "#message").focus();
}

function complain(error) {
  if (error.name === "AbortError") return;
  $("#problem").textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
}

async function connect() {
  try {
    const { data } = await (await call("v1/models")).json();
    $("#model").replaceChildren(...data.map((model) => new Option(model.id, model.id)));
    $("#problem").textContent = "";
    sessionStorage.setItem("token", token);
    lock(false);
  } catch (error) {
    complain(error);
    if ($("#unlock").hidden) setTimeout(connect, 2000); // it may still be loading its model
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

// Fills `run` as the answer arrives. `show` gets each round's reasoning and text as [accepted, other] pairs.
async function generate(body, run, show) {
  Object.assign(run, { text: "", reasoning: "", tokens: 0, accepted: 0, speed: 0 });
  const request = { ...body, stream: true, return_progress: true, stream_options: { include_rounds: true } };
  const options = { method: "POST", body: JSON.stringify(request), signal: running.signal };
  for await (const { choices: [choice], round, prompt_progress: read } of chunks(await call("v1/chat/completions", options))) {
    showProgress(read);
    run.finish = choice.finish_reason;
    if (!round) continue;
    let accepted = round.accepted_chars;
    const [reasoning, text] = [choice.delta.reasoning, choice.delta.content].map((said = "") => {
      const characters = [...said];
      const kept = characters.splice(0, accepted);
      accepted -= kept.length;
      return [kept.join(""), characters.join("")];
    });
    run.text += text.join("");
    run.reasoning += reasoning.join("");
    run.tokens += round.tokens;
    run.accepted += round.accepted_tokens;
    if (round.timings.decode_seconds > 0) run.speed = (run.tokens - 1) / round.timings.decode_seconds;
    if (body.max_draft_tokens !== 0) measure(run.speed, round);
    following(() => show(reasoning, text));
  }
}

// Shows how much of a long prompt has been read. Without `read`, it hides the bar.
function showProgress(read) {
  const bar = $("#reading");
  bar.hidden = !read || (bar.hidden && read.time_left_ms < 1000);
  if (bar.hidden) return;
  Object.assign($("progress", bar), { max: read.total, value: read.processed });
  const left = Math.ceil(read.time_left_ms / 1000);
  const time = `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`;
  $("span", bar).textContent = `Read ${read.processed} of ${read.total} tokens, ${read.cache} reused, ${time} left`;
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

// Returns a function that appends marked text to `root`, with fenced code in blocks of its own.
function writer(root) {
  let block = root.appendChild(element("div"));
  let line = ""; // so far, and the nodes that show it
  let nodes = [];
  return (pair) => pair.forEach((said, other) => {
    for (const part of said.split(/(?<=\n)/).filter(Boolean)) {
      nodes.push(block.appendChild(other ? new Text(part) : element("mark", part)));
      line += part;
      const code = block.tagName === "PRE";
      const fence = code ? /^ *```\s*$/.test(line) : /^ *```[^`]*\n$/.test(line);
      if (fence) {
        nodes.forEach((node) => node.remove());
        block = root.appendChild(element(code ? "div" : "pre"));
      }
      if (fence || line.endsWith("\n")) [line, nodes] = ["", []];
    }
  });
}

async function exclusively(work) {
  if (running) return;
  running = new AbortController();
  $("#send").textContent = "Stop";
  $("#problem").textContent = $("#status").textContent = "";
  await work().catch(complain);
  running = null;
  showProgress();
  $("#send").textContent = "Send";
}

async function ask(content) {
  const question = element("p", content, "question");
  const view = $("#answer").content.firstElementChild.cloneNode(true);
  const [think, write] = [writer($(".reasoning div", view)), writer($(".text", view))];
  const [chat, system, run] = [messages, $("#system").value.trim(), {}];
  const body = {
    model: $("#model").value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...chat, { role: "user", content }],
    temperature: $("#temperature").valueAsNumber,
    max_tokens: $("#most").valueAsNumber,
    seed: crypto.getRandomValues(new Uint32Array(1))[0], // the server's own would not fit a JavaScript number
  };
  $("#message").value = "";
  $("#chat").append(question, view);
  view.scrollIntoView();
  view.ariaBusy = true;
  try {
    await generate(body, run, (reasoning, text) => {
      $(".reasoning", view).hidden = !run.reasoning;
      think(reasoning);
      write(text);
    });
  } finally {
    view.ariaBusy = false;
    if (run.tokens) {
      chat.push({ role: "user", content }, { role: "assistant", content: run.text, reasoning: run.reasoning });
      following(() => conclude(view, body, run));
    } else {
      if (chat === messages) $("#message").value ||= content; // nothing came of it, so it can be sent again
      question.remove();
      view.remove();
    }
  }
}

function conclude(view, body, run) {
  const facts = [`${run.tokens} tokens`, `${Math.round((100 * run.accepted) / run.tokens)}% from drafts`];
  if (run.speed) facts.push(`${run.speed.toFixed(1)} tokens/s`);
  if (run.finish !== "stop") facts.push(run.finish ? "cut at the token limit" : "stopped");
  $(".facts span", view).textContent = facts.join(" · ");
  $(".rerun", view).hidden = !run.finish;
  $(".rerun", view).onclick = () => exclusively(() => race(view, body, run));
  $("#status").textContent = run.text;
}

async function race(view, body, drafted) {
  const [plain, verdict, other] = [{}, $(".verdict", view), $(".other", view)];
  const say = (text, kind = "") => Object.assign(verdict, { textContent: text, className: `verdict ${kind}` });
  const draw = () => {
    for (const [name, { speed = 0 }] of Object.entries({ drafted, plain })) {
      $(`.${name} b`, view).style.width = `${(100 * speed) / (Math.max(drafted.speed, plain.speed ?? 0) || 1)}%`;
      $(`.${name} output`, view).textContent = speed ? `${speed.toFixed(1)} tokens/s` : "–";
    }
    say(`Running without drafts: ${plain.tokens ?? 0} of ${drafted.tokens} tokens`);
  };
  $(".race", view).hidden = false;
  other.hidden = true;
  draw();
  view.scrollIntoView({ block: "end" });
  try {
    await generate({ ...body, max_draft_tokens: 0 }, plain, draw);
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

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if ($("#message").value.trim()) exclusively(() => ask($("#message").value));
};
$("#message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("#composer").requestSubmit();
};
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  token = $("#token").value.trim();
  $("#token").value = "";
  connect();
};
$("#clear").onclick = () => {
  running?.abort();
  messages = [];
  $("#chat").replaceChildren();
  for (const meter of document.querySelectorAll("dd")) meter.textContent = "–";
  $("#message").focus();
};
for (const example of $("#examples").children) {
  example.onclick = () => {
    $("#message").focus();
    exclusively(() => ask(example.textContent));
  };
}
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
connect();
