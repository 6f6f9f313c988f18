// Keeps the end of a growing list in view, until the reader scrolls up.
import { useLayoutEffect, useRef } from "./vendor.js";

const NEAR_END_PIXELS = 60;
const READER_EVENTS = ["wheel", "touchmove", "pointerdown", "keydown"];

/** `box` scrolls, and has one child. Each new `restartKey` goes back to the end. */
export function useFollowing(box, restartKey) {
  const state = useRef({ follows: true, lastTop: 0, wasHandled: false }).current;

  function follow() {
    if (!state.follows || !box.current) return;
    box.current.scrollTop = box.current.scrollHeight;
    state.lastTop = box.current.scrollTop;
  }
  function onScroll({ target: { scrollHeight, scrollTop, clientHeight } }) {
    const movedUp = state.lastTop - scrollTop;
    const fromEnd = scrollHeight - scrollTop - clientHeight;
    state.lastTop = scrollTop;
    // Content that shrinks for a moment also moves the view up a little, without the reader.
    if (movedUp > (state.wasHandled ? 0 : NEAR_END_PIXELS)) state.follows = fromEnd < 2;
    else if (movedUp < 0 && fromEnd < NEAR_END_PIXELS) state.follows = true;
  }
  useLayoutEffect(() => {
    const element = box.current;
    element.addEventListener("scroll", onScroll);
    for (const name of READER_EVENTS) {
      element.addEventListener(name, () => (state.wasHandled = true), { passive: true });
    }
    const observer = new ResizeObserver(follow);
    observer.observe(element);
    observer.observe(element.firstElementChild);
    return () => observer.disconnect();
  }, []);
  useLayoutEffect(() => {
    if (!restartKey) return;
    Object.assign(state, { follows: true, wasHandled: false });
    follow();
  }, [restartKey]);

  return { stopFollowing: () => (state.follows = false) };
}
