// Keeps what was typed into the launch form across a reload, in this tab only.

const DRAFT = "moetune draft";

/** `typed` maps each source to its own fields' values. `perSource` names those fields. */
export function saveDraft(form, typed, perSource) {
  const fields = [...form.elements]
    .filter(({ name, type, checked }) => name && (type !== "radio" || checked))
    .filter(({ name }) => !perSource.includes(name))
    .map(({ name, type, value, checked }) => [name, type === "checkbox" ? checked : value]);
  try {
    sessionStorage.setItem(DRAFT, JSON.stringify({ fields, typed: [...typed] }));
  } catch {
    // It is too large to keep, and an older draft must not pass for it.
    sessionStorage.removeItem(DRAFT);
  }
}

/** Fills the fields that all sources share, and returns the entries of `typed`. */
export function loadDraft(form) {
  const { fields = [], typed = [] } = JSON.parse(sessionStorage.getItem(DRAFT)) ?? {};
  for (const [name, value] of fields) {
    const field = form.elements[name];
    if (!field) continue;
    // The server may list its labels only later.
    const lacksOption = field.options && ![...field.options].some((each) => each.value === value);
    if (lacksOption) field.add(new Option(value, value));
    field[field.type === "checkbox" ? "checked" : "value"] = value;
  }
  return typed;
}
