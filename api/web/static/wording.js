// The server's messages name flags and fields. The page has its own names for those.

const names = {
  text: "the pasted text",
  model: "the model's config",
  baseline: "the deployed table",
  to: "“Go back to this”",
  force: "“Override”",
  replace: "“Drop the label's other rows”",
};

/** A title such as "Time limit, s" names its field without the unit. */
export function nameField(name, title) {
  names[name] = `“${title.replace(/, .*/, "")}”`;
}

/** A command in backticks is for a shell, so it keeps its flags. */
export function inPageWords(message) {
  const named = (whole, name = "") => {
    const key = name.replaceAll("-", "_");
    return Object.hasOwn(names, key) ? names[key] : whole;
  };
  return message
    .replace(/`[^`]*`|(?<![\w-])--([a-z-]+)/g, named)
    .replace(/^\w+(?=: )/, (name) => named(name, name));
}

/** What planning said, as the warnings that must be seen and the remarks that may be. */
export function splitNotices(notices) {
  const mark = /^warning: /;
  return {
    warnings: notices.filter((n) => mark.test(n)).map((n) => inPageWords(n.replace(mark, ""))),
    remarks: notices.filter((n) => !mark.test(n)).map(inPageWords),
  };
}
