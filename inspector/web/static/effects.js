// What the server asks the browser to do besides showing a panel.
function download(url, name) {
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
}

// The clipboard exists only on HTTPS and localhost; elsewhere the text arrives as a file.
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    download(URL.createObjectURL(new Blob([text], { type: "text/plain" })), "copied.txt");
  }
}

function follow(query) {
  const url = new URL(location.href);
  const kept = [...url.searchParams].filter(([key]) => key.startsWith("__"));
  url.search = new URLSearchParams([...Object.entries(query), ...kept]);
  history.replaceState(history.state, "", url);
  // A Space shows the app in a frame, and mirrors this message in its own address bar.
  if (window.parent !== window) window.parent.postMessage({ queryString: url.search }, "https://huggingface.co");
}

let handled = null;
watch("value", () => {
  const effect = JSON.parse(props.value || "{}");
  if (effect.id === handled) return;
  handled = effect.id;
  if (effect.download) download(effect.download, effect.name);
  if (effect.copy !== undefined) copy(effect.copy);
  if (effect.tab) [...document.querySelectorAll(".tab-wrapper button")].findLast((tab) => tab.textContent.trim() === effect.tab && !tab.closest(".visually-hidden"))?.click();
  if (effect.query) follow(effect.query);
  if (effect.reveal) document.getElementById(effect.reveal)?.scrollIntoView({ block: "nearest", behavior: "smooth" });
});
