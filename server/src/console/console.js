// @ts-check
// Sends the session with each request, keeps a page's live part fresh, and remembers the theme.

const REFRESH_MS = 1000;
const SESSION_HEADER = "tusk-session";
const DOWNLOAD_PATH = /^\/projects\/[^/]+\/repos\/[^/]+\/raw$/;
const root = document.documentElement;

function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

/**
 * Requests `url` with the session. The request is a POST if it has a `body`.
 * @param {string} url
 * @param {URLSearchParams} [body]
 */
function sendRequest(url, body) {
  const headers = { [SESSION_HEADER]: localStorage.getItem("session") ?? "" };
  return fetch(url, { method: body ? "POST" : "GET", headers, body });
}

/** @param {Response} response */
async function parsePage(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

/**
 * Replaces the current page with the one in `response`.
 * @param {Response} response
 */
async function showPage(response) {
  const page = await parsePage(response);
  document.title = page.title;
  document.body.replaceWith(page.body);
  await initializePage();
}

/**
 * Returns `url` with a ticket that lets the browser request it without the session. If the session
 * has ended, shows the login form and returns null.
 * @param {string} url
 */
async function authorizeDownload(url) {
  const { pathname, search } = new URL(url, location.href);
  const body = new URLSearchParams({ url: pathname + (search || "?") });
  const response = await sendRequest("/downloads", body);
  if (response.ok) return response.text();
  await showPage(response);
  return null;
}

/** @param {string} url */
async function startDownload(url) {
  const authorizedUrl = await authorizeDownload(url);
  if (authorizedUrl) location.assign(authorizedUrl);
}

/** @param {HTMLFormElement} form */
async function submitForm(form) {
  const body = new URLSearchParams();
  for (const [name, value] of new FormData(form)) body.append(name, String(value));
  const response = await sendRequest(form.action, body);
  if (response.redirected) location.assign(response.url);
  else await showPage(response);
}

/** @param {unknown} error */
function showRequestError(error) {
  console.error(error);
  document.getElementById("offline")?.removeAttribute("hidden");
  document.getElementById("loader")?.replaceChildren("The server does not answer.");
}

/**
 * Changes only what differs, so that focus, scrolling and selected text stay.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element) || old.tagName !== fresh.tagName) {
    old.replaceWith(fresh);
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  for (const [at, child] of before.entries()) {
    if (at < after.length) morph(child, after[at]);
    else child.remove();
  }
  old.append(...after.slice(before.length));
}

function showLogEnd() {
  const log = document.getElementById("log");
  log?.scrollTo(0, log.scrollHeight);
}

/** @param {Element} live */
async function refresh(live) {
  const answer = await sendRequest(location.href).catch(() => null);
  document.getElementById("offline")?.toggleAttribute("hidden", answer !== null);
  if (!answer) return;
  const page = await parsePage(answer);
  const fresh = page.getElementById("live");
  if (!fresh) return location.reload();
  const log = document.getElementById("log");
  const follows = !log || log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  morph(live, fresh);
  if (follows) showLogEnd();
}

async function keepFresh() {
  const live = document.querySelector("[data-live]");
  if (!live) return;
  if (!document.hidden) await refresh(live).catch(console.error);
  setTimeout(keepFresh, REFRESH_MS);
}

function showFocusedNode() {
  const graph = document.getElementById("graph");
  const focused = document.querySelector(".node.focus");
  if (!graph || !focused) return;
  const [frame, node] = [graph.getBoundingClientRect(), focused.getBoundingClientRect()];
  graph.scrollTo(node.right - frame.right + 48, node.bottom - frame.bottom + 48);
}

/**
 * Stores the session of a successful login, and opens the page that the user asked for.
 * @param {DOMStringMap} login
 */
function startSession(login) {
  localStorage.setItem("session", login.session ?? "");
  if (location.pathname === "/login") location.replace(login.location ?? "/");
  else location.reload();
}

/**
 * Replaces the loader, which the server sends to a request without a session.
 * @param {HTMLElement} loader
 */
async function loadPage(loader) {
  if (DOWNLOAD_PATH.test(location.pathname)) {
    loader.textContent = "The file is being downloaded.";
    return startDownload(location.href);
  }
  await showPage(await sendRequest(location.href));

  // The browser restores the scroll position too early, when only the loader is there.
  const [navigation] = performance.getEntriesByType("navigation");
  if (navigation instanceof PerformanceNavigationTiming && navigation.type !== "navigate") {
    scrollTo(0, Number(sessionStorage.getItem(`scroll ${location.href}`)));
  }
}

/** @returns {Promise<void>} */
async function initializePage() {
  const login = document.getElementById("session");
  if (login) return startSession(login.dataset);
  const loader = document.getElementById("loader");
  if (loader) return loadPage(loader);

  document.getElementById("theme")?.addEventListener("click", toggleTheme);
  showLogEnd();
  showFocusedNode();
  setTimeout(keepFresh, REFRESH_MS);
  for (const image of document.images) {
    if (image.dataset.src) image.src = (await authorizeDownload(image.dataset.src)) ?? "";
  }
}

document.addEventListener("submit", (event) => {
  if (!(event.target instanceof HTMLFormElement) || event.target.method !== "post") return;
  event.preventDefault();
  submitForm(event.target).catch(showRequestError);
});

document.addEventListener("click", (event) => {
  if (!(event.target instanceof HTMLAnchorElement)) return;
  if (!DOWNLOAD_PATH.test(event.target.pathname)) return;
  event.preventDefault();
  startDownload(event.target.href).catch(showRequestError);
});

addEventListener("pagehide", () => {
  sessionStorage.setItem(`scroll ${location.href}`, String(scrollY));
});

root.dataset.theme = localStorage.getItem("theme") ?? "";
initializePage().catch(showRequestError);
