// Keeps a page current. All markup comes from the hub, and a run's output goes in only as text.
"use strict";

const HEALTH_INTERVAL_MS = 15000;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
// Each live part as the hub last sent it, by id.
const sent = new Map(all("[data-live]").map((part) => [part.id, part.outerHTML]));
// The last answer for each part that is loaded by itself, by address.
const loaded = new Map();
let changes = null;
let isRefreshing = false;

async function fetchPage(address) {
  const response = await fetch(address);
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// What was ticked stays ticked, and the keyboard stays where it was.
function replace(old, fresh) {
  const identity = (element) => element.id || element.getAttribute("href") || element.outerHTML;
  const focused = old.contains(document.activeElement) && identity(document.activeElement);
  const ticked = new Set(all(":checked", old).map(identity));
  old.replaceWith(fresh);
  for (const control of all("a, button, input", fresh)) {
    if (ticked.has(identity(control))) control.checked = true;
    if (identity(control) === focused) control.focus({ preventScroll: true });
  }
  all("[data-load]", fresh).forEach(load);
  all("[data-stream]", fresh).forEach(follow);
}

async function refresh() {
  if (isRefreshing) return;
  isRefreshing = true;
  try {
    for (const fresh of all("[data-live]", await fetchPage(location.href))) {
      const old = document.getElementById(fresh.id);
      const isBeingCopied = !getSelection().isCollapsed && old?.contains(getSelection().anchorNode);
      if (!old || isBeingCopied || sent.get(fresh.id) === fresh.outerHTML) continue;
      sent.set(fresh.id, fresh.outerHTML);
      replace(old, fresh);
    }
    document.getElementById("offline").hidden = true;
  } catch {
    document.getElementById("offline").hidden = false;
  } finally {
    isRefreshing = false;
  }
}

// For what takes the hub a while, since it asks the nodes.
async function load(part) {
  const address = part.dataset.load;
  if (!loaded.has(address) || Date.now() - loaded.get(address).at >= HEALTH_INTERVAL_MS) {
    loaded.set(address, { page: loaded.get(address)?.page, at: Date.now() });
    showLoaded(address);
    loaded.get(address).page = await fetchPage(address).catch(() => null);
  }
  showLoaded(address);
}

function showLoaded(address) {
  const page = loaded.get(address).page;
  const part = all("[data-load]").find((part) => part.dataset.load === address);
  if (page === null) part?.replaceChildren("Its health is not known.");
  else if (page) part?.replaceChildren(...page.body.cloneNode(true).childNodes);
}

function follow(terminal) {
  const output = new EventSource(terminal.dataset.stream);
  output.onopen = () => terminal.replaceChildren();
  output.onmessage = ({ data }) => {
    if (!terminal.isConnected) output.close();
    const isAtEnd = terminal.scrollHeight - terminal.scrollTop - terminal.clientHeight < 40;
    terminal.append(JSON.parse(data));
    if (isAtEnd) terminal.scrollTop = terminal.scrollHeight;
  };
  output.addEventListener("end", () => output.close());
}

// A browser allows a host six connections, so a tab that is hidden gives its own up.
function listen() {
  changes?.close();
  if (document.hidden || sent.size === 0) return;
  changes = new EventSource("/events");
  changes.onmessage = changes.onerror = refresh;
}

document.addEventListener("click", async ({ target }) => {
  if (target.matches("[data-all]")) all("input[name=node]").forEach((box) => (box.checked = true));
  if (target.matches("[data-copy]")) {
    await navigator.clipboard.writeText(target.previousElementSibling.textContent);
    target.textContent = "Copied";
  }
});
document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
document.addEventListener("visibilitychange", listen);
setInterval(() => document.hidden || all("[data-load]").forEach(load), HEALTH_INTERVAL_MS / 3);
all("[data-load]").forEach(load);
all("[data-stream]").forEach(follow);
listen();
