// The page's side of a visit: its key, its address and history, and what the server may ask of the browser.
// `settings` is set by the server, just above this script.
const wi = (window.weightInspector = {});
const KEPT_AS = "weight-inspector-visit";

// A frame of another site may be denied all storage.
function inStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

// Gradio reloads the page after a broken connection, so the key has to outlive the page. It is handed on only as the
// page goes, so that a duplicated tab begins a visit of its own.
const how = performance.getEntriesByType("navigation")[0]?.type;
const inherited = inStorage((storage) => storage.getItem(KEPT_AS)) ?? (how === "reload" ? history.state?.[KEPT_AS] : null);
const key = inherited ?? [...crypto.getRandomValues(new Uint32Array(4))].map((part) => part.toString(16).padStart(8, "0")).join("");
let arrived = false;
let signingIn = false;
let turn = 0;
let number = 0; // Of the last event.

function ownQuery() {
  return new URLSearchParams([...new URLSearchParams(location.search)].filter(([name]) => settings.parameters.includes(name)));
}

// The address of a private Space carries a token, which its proxy wants to see on our requests too.
function routeTo(path) {
  const url = new URL(`${window.gradio_config.root}/${path}`);
  const sign = new URLSearchParams(location.search).get("__sign");
  if (sign) url.searchParams.set("__sign", sign);
  return url;
}

// Goes with every event, in its body: no cookie is needed, and no log sees it.
wi.visit = () => {
  if (history.state?.[KEPT_AS] !== key) history.replaceState({ [KEPT_AS]: key }, "");
  const after = number;
  // By the clock, so that the numbers go on rising after a reload.
  number = Math.max(after + 1, Date.now());
  const returned = how !== "navigate" && Boolean(inherited);
  return JSON.stringify({ key, arrived, returned, turn, number, after, query: ownQuery().toString() });
};

const stay = () => fetch(routeTo("visit/stay"), { method: "POST", body: key }).catch(() => null);
async function checkVisit() {
  if ((await stay())?.status === 410 && arrived && !document.hidden) wi.send("resume");
}

setInterval(stay, 60_000);
addEventListener("online", checkVisit);
document.addEventListener("visibilitychange", () => document.hidden || checkVisit());
addEventListener("popstate", () => {
  turn++;
  mirror();
  wi.send("follow");
});
addEventListener("pagehide", () => {
  inStorage((storage) => storage.setItem(KEPT_AS, key));
  if (!signingIn) navigator.sendBeacon(routeTo("visit/leave"), key);
});
addEventListener("pageshow", () => inStorage((storage) => storage.removeItem(KEPT_AS)));
inStorage((storage) => storage.removeItem(KEPT_AS));
if (inherited) stay();

// A Space shows the app in a frame, and copies this query into its own address bar.
function mirror() {
  if (window.parent !== window) window.parent.postMessage({ queryString: `?${ownQuery()}` }, "https://huggingface.co");
}

function toast(text) {
  const shown = Object.assign(document.createElement("div"), { className: "wi-toast", role: "status", textContent: text });
  document.querySelector(".wi-toast")?.remove();
  const anchor = document.activeElement.getBoundingClientRect();
  shown.style.cssText = `top:${anchor.bottom + 6}px; right:${Math.max(innerWidth - anchor.right, 8)}px`;
  document.body.append(shown);
  setTimeout(() => shown.remove(), 3000);
}

// The clipboard's API needs HTTPS and, in a frame, the other site's permission.
async function copied(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const supply = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
    document.addEventListener("copy", supply);
    const done = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return done;
  }
}

wi.copyLink = async () => {
  const link = `${location.origin}${location.pathname}?${ownQuery()}`;
  if (await copied(link)) toast("Link copied");
  else prompt("Link to this view", link);
};

wi.signIn = () => {
  signingIn = true;
  const target = `${location.pathname}?${ownQuery()}`;
  location.assign(routeTo(`login/huggingface?${new URLSearchParams({ _target_url: target })}`));
};

const save = (url, name) => Object.assign(document.createElement("a"), { href: url, download: name }).click();

// The first tab, and those that the server chose. Gradio reports them as if the visitor had clicked.
const echoes = new Set();
wi.isEcho = (label) => echoes.delete(label) || !arrived;

// An upload is held back until the server has said that it fits: Gradio would send it first, and fail in a toast.
let heldUpload = null;
document.addEventListener(
  "change",
  (event) => {
    const input = event.target;
    if (input.type !== "file" || !input.files.length) return;
    if (event.detail === "admitted") return;
    event.stopImmediatePropagation();
    heldUpload = input;
    const files = [...input.files];
    const nbytes = files.reduce((sum, file) => sum + file.size, 0);
    wi.send(input.nextElementSibling.id, JSON.stringify([nbytes, files.length === 1 ? files[0].name : ""]));
  },
  true,
);

// Gradio shows the text of whatever its upload throws, and has no event for it.
const plainFetch = window.fetch;
window.fetch = (url, options) =>
  plainFetch(url, options).catch((error) => {
    throw String(url).endsWith("/gradio_api/upload") ? new Error("The upload was lost, so choose the files again.") : error;
  });

// A panel is drawn a little after the effect that came with it.
async function drawn(id) {
  for (let tries = 0; tries < 40; tries++) {
    await new Promise((resolve) => setTimeout(resolve, 50));
    if (document.getElementById(id)?.offsetHeight) return document.getElementById(id);
  }
}

// If a panel grows during a smooth scroll, the browser's scroll anchoring moves the goal by as much.
const LONGEST_SCROLL = 5000;
let anchoring = null;
async function reveal([id, block]) {
  const panel = await drawn(id);
  clearTimeout(anchoring);
  document.body.style.overflowAnchor = "none";
  anchoring = setTimeout(() => (document.body.style.overflowAnchor = ""), LONGEST_SCROLL);
  panel?.scrollIntoView({ block, behavior: "smooth" });
}

wi.effects = {
  arrived: () => (arrived = true),
  address([query, ofTurn]) {
    const wanted = new URLSearchParams(query);
    // One that was on its way while the visitor went Back names the view that they left.
    if (ofTurn !== turn || wanted.toString() === ownQuery().toString()) return;
    const foreign = [...new URLSearchParams(location.search)].filter(([name]) => name.startsWith("__"));
    history.pushState({ [KEPT_AS]: key }, "", `${location.pathname}?${new URLSearchParams([...wanted, ...foreign])}`);
    mirror();
  },
  download: ([path, name]) => save(routeTo(path), name),
  upload: () => heldUpload?.dispatchEvent(new CustomEvent("change", { bubbles: true, detail: "admitted" })),
  async copy(text) {
    if (!(await copied(text))) save(URL.createObjectURL(new Blob([text], { type: "text/plain" })), "copied.txt");
  },
  check: () => wi.send("check"),
  logout: () => fetch(routeTo("logout"), { redirect: "manual" }),
  // Gradio keeps a hidden copy of each tab for measuring, and moves tabs that do not fit into a menu.
  tab(label) {
    const tabs = [...document.querySelectorAll(".tab-wrapper button")].filter((tab) => !tab.closest(".visually-hidden"));
    const wanted = tabs.find((tab) => tab.textContent.trim() === label);
    if (!wanted || wanted.matches(".selected")) return;
    echoes.add(label);
    wanted.click();
    // The focus would otherwise stay behind in the tab that is now hidden.
    wanted.focus({ preventScroll: true });
  },
  reveal,
  // A click marks its row at once, and Gradio does not draw a list again that it takes to be unchanged.
  async mark(name) {
    for (const row of (await drawn("names"))?.querySelectorAll(".wi-row") ?? []) {
      if (JSON.parse(row.dataset.value) === name) row.setAttribute("aria-current", "true");
      else row.removeAttribute("aria-current");
    }
  },
  async highlight(id) {
    const row = (await drawn(id))?.querySelector("[aria-current]");
    const list = row?.closest(".wi-names");
    if (list) list.scrollTop += row.getBoundingClientRect().top - list.getBoundingClientRect().top - list.clientHeight / 2;
  },
};
