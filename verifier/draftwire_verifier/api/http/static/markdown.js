// Renders a model's Markdown. Its HTML stays text, it loads no image, and what is rendered is sanitised too.

const parser = markdownit({ html: false, breaks: true }).disable("image");

// The content security policy forbids the style attribute that aligns a table's column.
parser.renderer.rules.th_open = parser.renderer.rules.td_open = (tokens, index, options, _, renderer) => {
  const style = tokens[index].attrGet("style");
  tokens[index].attrs = style && [["class", style.replace("text-align:", "")]];
  return renderer.renderToken(tokens, index, options);
};

export function renderMarkdown(source, marks) {
  const fragment = DOMPurify.sanitize(parser.render(source), { RETURN_DOM_FRAGMENT: true, FORBID_TAGS: ["img"] });
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  markDrafts(fragment, source, marks);
  return fragment;
}

// Finds each rendered line in the source, in order, and marks the parts of it that were drafted.
function markDrafts(fragment, source, marks) {
  const isDrafted = new Uint8Array(source.length);
  for (const [start, end] of marks) isDrafted.fill(1, start, end);
  const walker = document.createTreeWalker(fragment, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  let cursor = 0;
  for (const node of nodes.filter((each) => each.data.trim())) {
    const pieces = node.data.split(/(\n)/).flatMap((line) => {
      const start = line.trim() ? source.indexOf(line, cursor) : -1;
      if (start < 0) return [line]; // Markdown has changed it, as it does an escape
      cursor = start + line.length;
      return splitAtMarks(line, isDrafted.subarray(start, cursor));
    });
    node.replaceWith(...pieces);
  }
}

function splitAtMarks(line, isDrafted) {
  const pieces = [];
  for (let start = 0, end; start < line.length; start = end) {
    end = isDrafted.indexOf(1 - isDrafted[start], start);
    if (end < 0) end = line.length;
    const text = line.slice(start, end);
    pieces.push(isDrafted[start] ? Object.assign(document.createElement("mark"), { textContent: text }) : text);
  }
  return pieces;
}
