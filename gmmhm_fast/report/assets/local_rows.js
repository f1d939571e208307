// The verdict rows that this browser holds: in localStorage, or in memory where that fails.
// A row is an array of CSV cells. Python has already escaped them against spreadsheet formula injection.

// Pages of version 0.1 read the same entries, and expect five cells. The other cells are in a second entry.
const MAIN_CELL_COUNT = 5;

/** Call `callback(localStorage)`, and return false after a SecurityError or QuotaExceededError. */
function tryStorage(callback) {
  try {
    callback(localStorage);
    return true;
  } catch {
    return false;
  }
}

class LocalRows {
  /** @param {string} datasetId Digest of the images and their labels; the namespace of the storage keys. */
  constructor(datasetId) {
    this.mainPrefix = `gmmhm:${datasetId}:`;
    this.extraPrefix = `gmmhm-extra:${datasetId}:`;
    this.unsavedChanges = new Map();
    this.isWritable = tryStorage((storage) => {
      storage.setItem(this.mainPrefix, "");
      storage.removeItem(this.mainPrefix);
    });
  }

  /** Return a map from keys to rows. Storage that is full is still readable. */
  readRows() {
    const storedRows = [];
    tryStorage((storage) => {
      for (const storageKey of Object.keys(storage).filter((name) => name.startsWith(this.mainPrefix))) {
        const key = storageKey.slice(this.mainPrefix.length);
        const [digest, revision] = JSON.parse(storage.getItem(this.extraPrefix + key)) ?? ["", ""];
        if (key) storedRows.push([key, [...JSON.parse(storage.getItem(storageKey)), digest, revision]]);
      }
    });
    return new Map([...new Map([...storedRows, ...this.unsavedChanges])].filter(([, row]) => row));
  }

  /** Apply a map from keys to rows, where undefined deletes the row, and retry the changes that failed before. */
  writeChanges(changes) {
    this.unsavedChanges = new Map([...this.unsavedChanges, ...changes]);
    for (const [key, row] of this.unsavedChanges) {
      if (tryStorage((storage) => this.writeRow(storage, key, row))) this.unsavedChanges.delete(key);
    }
    this.isWritable = !this.unsavedChanges.size;
  }

  /** Each verdict has its own storage keys, so that concurrent tabs do not overwrite each other's verdicts. */
  writeRow(storage, key, row) {
    if (row) {
      storage.setItem(this.extraPrefix + key, JSON.stringify(row.slice(MAIN_CELL_COUNT)));
      storage.setItem(this.mainPrefix + key, JSON.stringify(row.slice(0, MAIN_CELL_COUNT)));
    } else {
      storage.removeItem(this.mainPrefix + key);
      storage.removeItem(this.extraPrefix + key);
    }
  }
}
