import { Component, html } from "./vendor.js";

/** Draws `view` again only if a prop has changed, so that a token or a key costs one item of a list. */
export class Memo extends Component {
  shouldComponentUpdate(props) {
    return Object.keys(props).some((name) => props[name] !== this.props[name]);
  }

  render({ view, ...props }) {
    return html`<${view} ...${props} />`;
  }
}
