// A browser drops the focus with the element that had it, and keys such as Esc then reach nothing.

const isUsable = (element) => element.checkVisibility() && !element.disabled;

function focusContainer(element) {
  if (!element.hasAttribute("tabindex")) {
    element.tabIndex = -1;
    element.addEventListener("blur", () => element.removeAttribute("tabindex"), { once: true });
  }
  element.focus({ preventScroll: true });
}

/** When the focused element is removed, hidden or disabled, its nearest container takes over. */
export function keepFocusWithin(root) {
  let path = [];
  root.addEventListener("focusin", (event) => {
    path = event.composedPath().filter((node) => node instanceof Element && root.contains(node));
  });
  function restore() {
    const [focused, ...containers] = path;
    if (!focused || isUsable(focused)) return;
    if (![focused, document.body].includes(document.activeElement)) return;
    const container = containers.find(isUsable);
    if (container) focusContainer(container);
  }
  const changes = { subtree: true, childList: true, attributeFilter: ["disabled", "hidden"] };
  new MutationObserver(restore).observe(root, changes);
}
