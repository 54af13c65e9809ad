// Each event joins Gradio's queue by a request of its own, and the results of all come down one stream. Left alone,
// Gradio loses two races between the reply to that request and the stream:
//
// - Results that come before the reply are put aside, and later drawn over newer ones. So the stream waits for the reply.
// - The server closes the stream when no event is left. An event that joins just then finds it still open, opens no
//   other, and is never answered. So the reply waits until the open stream has named its event, or has closed.
//
// Events join one at a time, so that a slow request is not overtaken. Whatever is lost on the way becomes an error,
// after which Gradio reloads the page and the visit is taken up again.
{
  const LONGEST_JOIN = 30_000;
  const LONGEST_SILENCE = 5_000;
  const innerFetch = window.fetch;
  const replied = new Set();
  const named = new Set();
  const waiting = new Set();
  let lastJoin = Promise.resolve();
  let isJoining = false;
  let stream = null; // Its abort signal.

  // Neither polls nor sleeps, because a hidden tab may get one timer a minute.
  const changed = () => waiting.forEach((look) => look());
  function until(condition) {
    return new Promise((resolve) => {
      const look = () => condition() && waiting.delete(look) && resolve();
      waiting.add(look);
      look();
    });
  }

  function nextTask() {
    const { port1, port2 } = new MessageChannel();
    port2.postMessage(null);
    return new Promise((resolve) => (port1.onmessage = resolve)).then(() => port1.close());
  }

  async function ask(request, options) {
    isJoining = true;
    try {
      const response = await innerFetch(request, { ...options, signal: AbortSignal.timeout(LONGEST_JOIN) });
      const reply = response.ok ? await response.clone().json() : {};
      replied.add(reply.event_id);
      return [response, reply];
    } finally {
      isJoining = false;
      changed();
    }
  }

  async function join(request, options) {
    const asked = lastJoin.then(() => ask(request, options));
    lastJoin = asked.catch(() => {});
    const [response, reply] = await asked;
    if (!reply.event_id) return response;
    await until(() => !stream || named.has(reply.event_id));
    // Reading the body anew would take Gradio past the next task.
    return Object.assign(response, { json: async () => reply });
  }

  async function introduce(id) {
    named.add(id);
    changed();
    await until(() => replied.has(id) || !isJoining);
  }

  // A browser asks again, unseen, if its connection drops before the first byte. What the server had sent is then gone.
  function refuseGaps({ event_id: id, msg }, silence) {
    const lacksItsStart = id && !named.has(id) && !["estimation", "process_starts"].includes(msg);
    if (lacksItsStart || (msg === "heartbeat" && silence > LONGEST_SILENCE)) throw new Error("Some results were lost.");
  }

  async function relay(body, toGradio) {
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    const opened = performance.now();
    let unfinished = "";
    let hasResults = false;
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const lines = (unfinished + part.value).split("\n");
      unfinished = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data:"))) {
        const message = JSON.parse(line.slice("data:".length));
        const { event_id: id, msg } = message;
        hasResults ||= Boolean(id);
        refuseGaps(message, hasResults ? 0 : performance.now() - opened);
        if (id && !named.has(id)) await introduce(id);
        // Gradio has then taken in the reply, and the message before.
        await nextTask();
        toGradio.enqueue(new TextEncoder().encode(`${line}\n\n`));
        if (msg === "close_stream") return toGradio.close();
      }
    }
    throw new Error("The stream of results was cut off.");
  }

  async function listen(request, options) {
    const signal = (stream = options?.signal ?? request.signal);
    function ended() {
      if (stream === signal) stream = null;
      changed();
    }
    // Events that were held back have to hear of it too.
    const broken = () => (ended(), nextTask());

    signal.addEventListener("abort", ended);
    let response;
    try {
      response = await innerFetch(request, options);
    } finally {
      if (!response?.ok) await broken();
    }
    if (!response.ok) return response;
    const start = (toGradio) => void relay(response.body, toGradio).catch((error) => broken().then(() => toGradio.error(error)));
    return new Response(new ReadableStream({ start }), response);
  }

  window.fetch = (request, options) => {
    const { pathname } = new URL(request.url ?? request, document.baseURI);
    if (pathname.endsWith("/queue/join")) return join(request, options);
    return pathname.endsWith("/queue/data") ? listen(request, options) : innerFetch(request, options);
  };
}
