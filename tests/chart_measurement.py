"""A script that measures the text of a page's charts in the browser."""

# Its argument is the minimum font size in pixels. It returns a message for each fault.
FIND_TEXT_FAULTS_JS = """minFontSize => [...document.querySelectorAll(":is(.drawing, .plot) svg")].flatMap(svg => {
    const [name, frame, faults] = [svg.closest("[id], header, main").id, svg.getBoundingClientRect(), []];
    const labels = [...svg.querySelectorAll("text")].filter(text => frame.width && text.textContent).map(text => {
        const { a, b } = text.getScreenCTM();
        const size = parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
        // Shrink the line box, which includes leading, to one font size across the line.
        const { x, y, width, height } = text.getBoundingClientRect();
        const [dx, dy] = Math.abs(b) > Math.abs(a) ? [(width - size) / 2, 1] : [1, (height - size) / 2];
        return { text: text.textContent, size, left: x + dx, right: x + width - dx, top: y + dy, bottom: y + height - dy };
    });
    const minSize = Math.min(...labels.map(label => label.size));
    if (minSize < minFontSize) faults.push(`${name}: text of ${minSize.toFixed(1)} px`);
    labels.forEach((label, index) => {
        if (label.left < frame.left || label.right > frame.right || label.top < frame.top || label.bottom > frame.bottom)
            faults.push(`${name}: "${label.text}" is clipped`);
        for (const other of labels.slice(index + 1))
            if (label.left < other.right && other.left < label.right && label.top < other.bottom && other.top < label.bottom)
                faults.push(`${name}: "${label.text}" overlaps "${other.text}"`);
    });
    return faults;
})"""  # noqa: E501
