// Calls the server's OpenAI API.

export class NeedsToken extends Error {}

let token = sessionStorage.getItem("token") ?? "";

export function setToken(text) {
  token = text;
  sessionStorage.setItem("token", token);
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", "X-Requested-With": "draftwire", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new NeedsToken(token ? "The server refused that token." : "");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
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

// An answer's text and its reasoning each have `marks`: the [start, end] of every stretch of accepted drafts.
export function emptyAnswer() {
  return { text: "", reasoning: "", marks: { text: [], reasoning: [] }, tokens: 0, accepted: 0, speed: 0 };
}

function addRound(answer, delta, round) {
  let acceptedChars = round.accepted_chars;
  for (const [part, said = ""] of [["reasoning", delta.reasoning], ["text", delta.content]]) {
    const accepted = [...said].slice(0, acceptedChars);
    const start = answer[part].length;
    if (accepted.length) answer.marks[part].push([start, start + accepted.join("").length]);
    acceptedChars -= accepted.length;
    answer[part] += said;
  }
  answer.tokens += round.tokens;
  answer.accepted += round.accepted_tokens;
  if (round.timings.decode_seconds > 0) answer.speed = (answer.tokens - 1) / round.timings.decode_seconds;
}

// Fills `answer` as it arrives, and yields each chunk.
export async function* generate(body, answer, signal) {
  const request = { ...body, stream: true, return_progress: true, stream_options: { include_rounds: true } };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  for await (const chunk of chunks(response)) {
    const [choice] = chunk.choices;
    answer.finish = choice.finish_reason;
    if (chunk.round) addRound(answer, choice.delta, chunk.round);
    yield chunk;
  }
}
