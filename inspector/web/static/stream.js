// Gradio's server closes its stream of results when no event is left. An event that joins just then finds the stream
// still open in the browser, opens no other, and is never answered. So Gradio learns that an event has joined only once
// the open stream has named that event, or has closed.
{
  const LONGEST_WAIT = 2000;
  const innerFetch = window.fetch;
  const heard = new Set();
  let stream = null; // Its abort signal.

  async function listen(body) {
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      for (const [, id] of part.value.matchAll(/"event_id": ?"(\w+)"/g)) heard.add(id);
    }
  }

  async function settled(id) {
    const deadline = performance.now() + LONGEST_WAIT;
    while (stream && !stream.aborted && !heard.has(id) && performance.now() < deadline) {
      await new Promise((resolve) => setTimeout(resolve, 4));
    }
  }

  window.fetch = async (request, options) => {
    const url = String(request.url ?? request);
    const signal = options?.signal ?? request.signal;
    const isStream = url.includes("/queue/data");
    if (isStream) stream = signal;
    const response = await innerFetch(request, options);
    if (isStream && response.ok) listen(response.clone().body).catch(() => {});
    if (url.includes("/queue/join") && response.ok) await settled((await response.clone().json()).event_id);
    return response;
  };
}
