// The verdicts of earlier rounds and of this browser, with undo and CSV export.

const [IMAGE, FINDING, , VERDICT, LABEL, DIGEST, REVISION] = Array(7).keys(); // the indices of reportData.csvColumns

const getRowKey = ([image, finding]) => JSON.stringify([image, finding]);
const getRevision = (row) => Number(row?.[REVISION] ?? 0);

class VerdictStore {
  /**
   * @param {object} reportData The page's data. Its `importedRows` are the verdicts of earlier rounds.
   * @param {() => void} onChange Called after every change.
   */
  constructor({ datasetId, importedRows, csvColumns, items, imageDigests }, onChange) {
    this.storage = new LocalRows(datasetId);
    this.csvColumns = csvColumns;
    this.importedRows = importedRows;
    const rowsByRevision = importedRows.toSorted((first, second) => getRevision(first) - getRevision(second));
    this.importedRowsByKey = new Map(rowsByRevision.map((row) => [getRowKey(row), row]));
    this.digestsByImage = new Map(items.map((item) => [item.csvCells[IMAGE], imageDigests[item.imageIndex]]));
    this.undoStack = [];
    this.isDownloaded = true;
    this.onChange = onChange;
    this.loadRows();
    // Chromium sends no storage events between file: URLs, so reload other tabs' verdicts on focus.
    addEventListener("focus", () => {
      const serializeRows = () => JSON.stringify([...this.localRows].sort());
      const previousRows = serializeRows();
      this.loadRows();
      if (serializeRows() !== previousRows) onChange();
    });
    // Writable storage is no guarantee: a private window discards it on closing, and a page cannot detect one.
    addEventListener("beforeunload", (event) => {
      if (!this.isDownloaded && this.rows.length) event.preventDefault();
    });
  }

  /** Compute `rows`, the download. If a local verdict contradicts an imported one, it has both: gmmhm reports them. */
  loadRows() {
    this.localRows = this.storage.readRows();
    const newRows = new Map([...this.localRows].filter(([key, row]) => this.isNewRow(key, row)));
    const isReplaced = (row) => row[VERDICT] === "unsure" && newRows.has(getRowKey(row));
    this.rows = [...this.importedRows.filter((row) => !isReplaced(row)), ...newRows.values()];
    this.rowsByKey = new Map([...this.importedRowsByKey, ...newRows]);
    const unusableRows = [...this.rowsByKey.values()].filter((row) => row[VERDICT] === "unusable");
    this.unusableRowsByImage = new Map(unusableRows.map((row) => [row[IMAGE], row]));
  }

  /** Whether a local row is neither imported already nor superseded by an imported row. */
  isNewRow(key, row) {
    const importedRow = this.importedRowsByKey.get(key);
    if (!importedRow) return true;
    if (getRevision(row) !== getRevision(importedRow)) return getRevision(row) > getRevision(importedRow);
    return row[VERDICT] !== "unsure" && [VERDICT, LABEL].some((column) => row[column] !== importedRow[column]);
  }

  /** Return the item's `{ verdict, label }`, or undefined. "unusable" applies to all findings of an image. */
  getVerdict(item) {
    const row = this.unusableRowsByImage.get(item.csvCells[IMAGE]) ?? this.rowsByKey.get(getRowKey(item.csvCells));
    return row && { verdict: row[VERDICT], label: row[LABEL] };
  }

  /** If multi-label, "unusable" has a row without a finding, which is independent of the findings' rows. */
  setVerdict(item, verdict, label = "") {
    const [image, finding] = item.csvCells;
    const unusableRow = finding ? this.unusableRowsByImage.get(image) : undefined;
    const changes = new Map();
    const isImageUnusable = unusableRow || (finding && verdict === "unusable");
    if (unusableRow?.[FINDING]) changes.set(getRowKey(unusableRow), undefined); // stored by version 0.1
    if (isImageUnusable) changes.set(...this.createEntry([image, "", "", "unusable", ""]));
    if (!finding || verdict !== "unusable") changes.set(...this.createEntry([...item.csvCells, verdict, label]));
    this.recordStep(changes, item);
  }

  /** Delete the verdict that `getVerdict` returns. */
  clearVerdict(item) {
    const row = this.unusableRowsByImage.get(item.csvCells[IMAGE]) ?? item.csvCells;
    this.recordStep(new Map([[getRowKey(row), undefined]]), item);
  }

  /** Delete all local verdicts of this dataset, as one undo step. */
  clearLocalRows() {
    this.recordStep(new Map([...this.localRows.keys()].map((key) => [key, undefined])));
  }

  /** Revert the last step. Return its item, or undefined if it was not about a single item. */
  undoLastStep() {
    const step = this.undoStack.pop();
    if (step) this.applyChanges(step.inverse);
    return step?.item;
  }

  /** Return the key and the row for the first five cells. It continues the revision of the imported verdict. */
  createEntry(cells) {
    const key = getRowKey(cells);
    return [key, [...cells, this.digestsByImage.get(cells[IMAGE]), this.importedRowsByKey.get(key)?.[REVISION] ?? ""]];
  }

  recordStep(changes, item) {
    const inverse = new Map([...changes.keys()].map((key) => [key, this.localRows.get(key)]));
    this.undoStack.push({ item, inverse });
    this.applyChanges(changes);
  }

  applyChanges(changes) {
    this.storage.writeChanges(changes);
    this.isDownloaded = false;
    this.loadRows();
    this.onChange();
  }

  downloadCsv() {
    this.loadRows();
    // Version 0.1 stored no digest. The dataset ID of a local row covers the content of its image.
    const addDigest = (row) => row.with(DIGEST, row[DIGEST] || (this.digestsByImage.get(row[IMAGE]) ?? ""));
    const quoteCell = (cell) => `"${cell.replaceAll('"', '""')}"`;
    const lines = this.rows.map((row) => addDigest(row).map(quoteCell).join(",")).sort();
    const text = `\ufeff${[this.csvColumns.join(","), ...lines].join("\r\n")}\r\n`; // Excel needs the BOM for UTF-8
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
    link.download = "verdicts.csv";
    link.click();
    this.isDownloaded = true;
  }
}
