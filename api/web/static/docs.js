// The API reference, drawn from the server's OpenAPI specification.

import { html, prose, table } from "./dom.js";

const spec = await (await fetch("openapi.json")).json();

function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return html("a", { href: `#${name}` }, name);
  }
  if (schema.anyOf) {
    const types = schema.anyOf.filter((one) => one.type !== "null").map(typeOf);
    return types.flatMap((type, index) => (index ? [" or ", type] : [type]));
  }
  return schema.items ? ["list of ", typeOf(schema.items)] : (schema.type ?? "any");
}

function fieldTable(fields) {
  const meaning = ({ schema }) => [
    prose(schema.description),
    [undefined, null, false].includes(schema.default)
      ? ""
      : ` Default: ${JSON.stringify(schema.default)}.`,
  ];
  const columns = [
    { title: "Name", cell: (field) => [html("code", {}, field.name), field.required && " *"] },
    { title: "Type", cell: (field) => typeOf(field.schema) },
    { title: "Meaning", cell: meaning },
  ];
  return fields.length > 0 && table(columns, fields);
}

const fieldsOf = ({ properties = {} }) =>
  Object.entries(properties).map(([name, schema]) => ({ name, schema }));

/** One command for each example body. A route that would change real results has none. */
function commands({ method, path, parameters = [], requestBody, ...route }) {
  if (!route["x-example-query"]) return [];
  const id = parameters.find((one) => one.in === "path")?.schema.examples[0];
  const url = new URL(path.slice(1).replace("{id}", id), location);
  url.search = new URLSearchParams(route["x-example-query"]);
  const isBinary = "application/zip" in (route.responses[200]?.content ?? {});
  const words = [
    "curl --fail",
    route.security?.length === 1 && '-H "Authorization: Bearer $MOETUNE_TOKEN"',
    method !== "get" && !requestBody && `-X ${method.toUpperCase()}`,
    // Under another name, so that it cannot replace a table that is in use.
    (isBinary || path.includes(".")) && `-o example-${path.split("/").pop()}`,
    `'${url}'`,
  ];
  const command = words.filter(Boolean).join(" ");
  if (route["x-example-query"].wait) {
    return [`while ${command} | grep -qE '"status":"(queued|running)"'; do :; done`];
  }
  if (!requestBody) return [command];
  const [[type, { examples }]] = Object.entries(requestBody.content);
  return Object.values(examples).map(({ value }) => {
    const body = typeof value === "string" ? value : JSON.stringify(value);
    return `${command} -H 'Content-Type: ${type}' --data-binary '${body}'`;
  });
}

function answerTable(responses) {
  const body = ([, { content }]) => {
    const schema = content?.["application/json"]?.schema;
    return schema ? typeOf(schema) : Object.keys(content ?? {}).join();
  };
  const columns = [
    { title: "Status", cell: ([status]) => status },
    { title: "Body", cell: body },
    { title: "Meaning", cell: ([, answer]) => prose(answer.description) },
  ];
  return table(columns, Object.entries(responses));
}

const title = ({ method, path }) => [html("span", { class: "trait" }, method.toUpperCase()), path];

function routeCard(route) {
  const bodies = Object.values(route.requestBody?.content ?? {});
  return html(
    "section",
    { class: "card", id: route.operationId },
    html("h2", {}, title(route)),
    html("p", {}, prose(route.description)),
    commands(route).map((command) => html("pre", {}, command)),
    fieldTable([...(route.parameters ?? []), ...bodies.flatMap((body) => fieldsOf(body.schema))]),
    answerTable(route.responses),
  );
}

function schemaCard([name, schema]) {
  return html(
    "section",
    { class: "card", id: name },
    html("h2", {}, name),
    html("p", {}, prose(schema.description), schema.enum && `One of ${schema.enum.join(", ")}.`),
    fieldTable(fieldsOf(schema)),
  );
}

const routes = Object.entries(spec.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, route]) => ({ ...route, method, path })),
);
document
  .getElementById("routes")
  .append(...routes.map((route) => html("a", { href: `#${route.operationId}` }, title(route))));
document
  .getElementById("reference")
  .append(
    html("h1", {}, `moetune ${spec.info.version} API`),
    html("p", {}, prose(spec.info.description), " A star marks a required parameter."),
    ...routes.map(routeCard),
    html("h1", {}, "Bodies"),
    ...Object.entries(spec.components.schemas).map(schemaCard),
  );
// The browser looked for the address's target before it was drawn.
document.getElementById(location.hash.slice(1))?.scrollIntoView();
