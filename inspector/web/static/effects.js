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

// Gradio keeps a hidden copy of each tab for measuring, and moves tabs that do not fit into a menu.
function showTab(label) {
  const tabs = [...document.querySelectorAll(".tab-wrapper button")].filter((tab) => !tab.closest(".visually-hidden"));
  const wanted = tabs.find((tab) => tab.textContent.trim() === label);
  wanted?.click();
  // The focus would otherwise stay behind in the tab that is now hidden.
  wanted?.focus({ preventScroll: true });
}

let handled = null;
watch("value", () => {
  const effect = JSON.parse(props.value || "{}");
  if (effect.id === handled) return;
  handled = effect.id;
  if (effect.download) download(effect.download, effect.name);
  if (effect.copy !== undefined) copy(effect.copy);
  if (effect.tab) showTab(effect.tab);
  if (effect.query) follow(effect.query);
  if (effect.reveal) document.getElementById(effect.reveal)?.scrollIntoView({ block: "nearest", behavior: "smooth" });
});
