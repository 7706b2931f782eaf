// Keeps farm's pages up to date. The server renders and escapes all HTML. This script polls the URL in
// each element's data-live attribute, and patches the differences into the DOM.
import { drawMap } from "./map.js";

const page = document.getElementById("page");
const offlineNotice = document.getElementById("offline");
// For each live region, its request in flight or the timer of its next refresh.
const regions = new WeakMap();
// The form controls whose value the user has set. All others show the value that the server rendered.
let editedControls = new WeakSet();
let debounceTimer;

// Patching nodes in place preserves focus, text selection, scroll positions and CSS transitions.
function patchNode(current, updated) {
  if (current.nodeType !== Node.ELEMENT_NODE) {
    if (current.data !== updated.data) current.data = updated.data;
    return;
  }
  const renderedValue = updated.value;
  const urlChanged = current.dataset.live !== updated.dataset.live;
  if (current.tagName !== "CANVAS") {
    for (const { name } of [...current.attributes]) if (!updated.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of updated.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
  if (!current.dataset.live) patchChildren(current, updated);
  else if (urlChanged) refreshRegion(current);
  // Once a control has been edited, its attributes no longer determine its value.
  if (current.matches("input, select") && !editedControls.has(current) && current.value !== renderedValue) {
    current.value = renderedValue;
  }
}

function patchChildren(current, updated) {
  const childrenById = new Map([...current.children].filter((child) => child.id).map((child) => [child.id, child]));
  const updatedIds = new Set([...updated.children].map((child) => child.id));
  for (const [id, child] of childrenById) if (!updatedIds.has(id)) child.remove();
  let next = current.firstChild;
  for (const child of [...updated.childNodes]) {
    const match = child.id ? childrenById.get(child.id) : next && !next.id && next.nodeName === child.nodeName && next;
    if (!match) {
      current.insertBefore(child, next);
      continue;
    }
    // Remove the nodes before the match instead of moving it, which would reset its scroll position.
    while (next && next !== match && !next.id) {
      next = next.nextSibling;
      (next ? next.previousSibling : current.lastChild).remove();
    }
    if (match === next) next = next.nextSibling;
    else current.insertBefore(match, next);
    patchNode(match, child);
  }
  while (next) {
    const extra = next;
    next = next.nextSibling;
    extra.remove();
  }
}

// fetch() rejects relative URLs if the page's own URL contains credentials.
const resolveUrl = (url) => new URL(url, location.origin + location.pathname);

function renderResponse(region, responseDocument, errorMessage) {
  if (region === page) {
    offlineNotice.hidden = !errorMessage;
    offlineNotice.textContent = errorMessage ?? "";
  } else if (errorMessage) {
    region.replaceChildren(Object.assign(document.createElement("p"), { className: "note", textContent: errorMessage }));
  }
  if (errorMessage) return;
  const isAtBottom = "follow" in region.dataset && region.scrollHeight - region.scrollTop - region.clientHeight < 30;
  const focused = document.activeElement;
  patchChildren(region, responseDocument.getElementById(region.id));
  // An element loses the focus when it is moved, or replaced by the button with the inverse action.
  if (focused !== document.activeElement) {
    (focused.isConnected ? focused : document.getElementById(focused.dataset.inverse))?.focus({ preventScroll: true });
  }
  if (isAtBottom) region.scrollTop = region.scrollHeight;
  initializeRegions();
}

async function refreshRegion(region) {
  const requestToken = {};
  clearTimeout(regions.get(region)?.timer);
  regions.set(region, requestToken);
  if (!region.isConnected) return;
  const startTime = performance.now();
  let responseDocument, errorMessage;
  try {
    const response = await fetch(resolveUrl(region.dataset.live));
    responseDocument = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) errorMessage = responseDocument.getElementById("error-message")?.textContent ?? `Error ${response.status}`;
  } catch {
    errorMessage = "The monitor is unreachable. This page may be out of date.";
  }
  if (regions.get(region) !== requestToken) return;
  renderResponse(region, responseDocument, errorMessage);
  if (region !== page && region.querySelector("[data-has-more]")) return scheduleRefresh(region, 100);
  // Poll slow pages less often, so that an open page uses a small fraction of the monitor's time.
  scheduleRefresh(region, Math.min(Math.max(1000, 15 * (performance.now() - startTime)), 10000));
}

function scheduleRefresh(region, milliseconds) {
  const timer = setTimeout(() => (document.hidden ? scheduleRefresh(region, 1000) : refreshRegion(region)), milliseconds);
  regions.set(region, { timer });
}

function initializeRegions() {
  for (const region of page.querySelectorAll("[data-live]")) if (!regions.has(region)) refreshRegion(region);
  for (const canvas of page.querySelectorAll("canvas[data-map]")) drawMap(canvas, navigateTo);
}

function navigateTo(url, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", new URL(url, document.URL));
  loadLocation();
}

function loadLocation() {
  page.dataset.live = location.pathname + location.search;
  refreshRegion(page);
}

function showToast(message, isSuccess) {
  const toast = document.createElement("div");
  toast.className = `toast show px-3 py-2 border-0 text-bg-${isSuccess ? "success" : "danger"}`;
  toast.textContent = message;
  document.getElementById("toast-container").append(toast);
  setTimeout(() => toast.remove(), isSuccess ? 4000 : 10000);
}

async function submitAction(button) {
  try {
    const response = await fetch(resolveUrl(button.dataset.post), { method: "POST" });
    showToast(response.ok ? (await response.json()).message : await response.text(), response.ok);
  } catch {
    showToast("The monitor is unreachable.", false);
  }
  refreshRegion(page);
}

page.addEventListener("click", (event) => {
  const button = event.target.closest("[data-post]");
  const link = event.target.closest("a[data-in-place]");
  // By the second click of a double click, the button with the inverse action may be under the pointer.
  if (button && event.detail <= 1) submitAction(button);
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    navigateTo(link.getAttribute("href"));
    if (link.closest(".page-links")) (link.closest("section[id]") ?? document.body).scrollIntoView({ behavior: "instant" });
  }
});

// A key that is held down would alternate between an action and its inverse.
page.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && event.target.matches("[data-post]")) event.preventDefault();
});

page.addEventListener("input", ({ target }) => {
  editedControls.add(target);
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => {
    const query = new URLSearchParams(location.search);
    query.set(target.name, target.value);
    query.delete("page");
    navigateTo(`?${query}`, true);
  }, 150);
});

addEventListener("popstate", () => {
  clearTimeout(debounceTimer);
  editedControls = new WeakSet();
  loadLocation();
});
addEventListener("resize", initializeRegions);
new MutationObserver(initializeRegions).observe(document.documentElement, { attributeFilter: ["data-bs-theme"] });
initializeRegions();
scheduleRefresh(page, 1000);
