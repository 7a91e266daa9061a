// Keeps a page current. All markup comes from the hub, and a run's output goes in only as text.
"use strict";

const HEALTH_INTERVAL_MS = 15000;
// The hub announces a change at least every six seconds, so a longer silence means that it hangs.
const SILENCE_MS = 8000;
const PAGE_TIMEOUT_MS = 5000;
const HEALTH_TIMEOUT_MS = 45000;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
// Each live part as the hub last sent it, by id.
const sent = new Map(all("[data-live]").map((part) => [part.id, part.outerHTML]));
// The last answer for each part that is loaded by itself, by address.
const loaded = new Map();
let changes = null;
let isRefreshing = false;
let refreshedAt = Date.now();
// A page about one run names that run here, and so never turns into another's.
const source = document.querySelector("[data-source]")?.dataset.source ?? location.href;

async function fetchPage(address, timeout) {
  const response = await fetch(address, { signal: AbortSignal.timeout(timeout) });
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

function isPaused() {
  const selection = getSelection();
  return !selection.isCollapsed && all("[data-live]").some((part) => selection.containsNode(part, true));
}

// What was ticked or typed stays, and the keyboard stays on the same control or on none.
function replace(old, fresh) {
  const identity = (control) => control.id || control.getAttribute("href") || control.dataset.copy || control.outerHTML;
  const controls = (part) => new Map(all("a, button, input", part).map((control) => [identity(control), control]));
  const focused = old.contains(document.activeElement) && identity(document.activeElement);
  const [before, after] = [controls(old), controls(fresh)];
  for (const [key, control] of after) {
    if (control.matches("input[id]") && before.has(key)) {
      Object.assign(control, { checked: before.get(key).checked, value: before.get(key).value });
    }
  }
  old.replaceWith(fresh);
  after.get(focused)?.focus({ preventScroll: true });
  all("[data-load]", fresh).forEach(load);
  all("[data-stream]", fresh).forEach(follow);
}

// The parts change together or not at all, so that a button always belongs to what is shown beside it.
async function refresh() {
  if (isRefreshing) return;
  isRefreshing = true;
  const page = await fetchPage(source, PAGE_TIMEOUT_MS).catch(() => null);
  isRefreshing = false;
  refreshedAt = Date.now();
  document.getElementById("offline").hidden = page !== null;
  if (page === null || isPaused()) return;
  for (const fresh of all("[data-live]", page)) {
    const old = document.getElementById(fresh.id);
    if (!old || sent.get(fresh.id) === fresh.outerHTML) continue;
    sent.set(fresh.id, fresh.outerHTML);
    replace(old, fresh);
  }
}

// For what takes the hub a while, since it asks the nodes.
async function load(part) {
  const address = part.dataset.load;
  if (!loaded.has(address) || Date.now() - loaded.get(address).at >= HEALTH_INTERVAL_MS) {
    loaded.set(address, { page: loaded.get(address)?.page, at: Date.now() });
    showLoaded(address);
    loaded.get(address).page = await fetchPage(address, HEALTH_TIMEOUT_MS).catch(() => null);
  }
  showLoaded(address);
}

function showLoaded(address) {
  const page = loaded.get(address).page;
  const part = all("[data-load]").find((part) => part.dataset.load === address);
  if (!part || isPaused()) return;
  if (page === null) part.replaceChildren("Its health is not known.");
  else if (page && part.innerHTML !== page.body.innerHTML) part.replaceChildren(...page.body.cloneNode(true).childNodes);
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
    await navigator.clipboard.writeText(target.dataset.copy);
    target.textContent = "Copied";
  }
});
document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
document.addEventListener("selectionchange", () => {
  const notice = document.getElementById("paused");
  const wasPaused = !notice.hidden;
  notice.hidden = !isPaused();
  if (wasPaused && notice.hidden) refresh();
});
document.addEventListener("visibilitychange", listen);
setInterval(() => document.hidden || sent.size === 0 || Date.now() - refreshedAt < SILENCE_MS || refresh(), 1000);
setInterval(() => document.hidden || all("[data-load]").forEach(load), HEALTH_INTERVAL_MS / 3);
all("[data-load]").forEach(load);
all("[data-stream]").forEach(follow);
listen();
