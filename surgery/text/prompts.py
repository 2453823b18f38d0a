"""What a model is asked when it writes its own text to learn from. None is among the evaluation's prompts."""

PROMPTS = (
    "How does a heat pump warm a house in winter?",
    "Write a JavaScript function that groups an array of objects by a key.",
    "Solve 3x + 7 = 25, and check the result.",
    "¿Cuáles son las ventajas de viajar en tren?",
    'You can call get_weather(city, unit). Reply with the JSON call for: "Is it cold in Oslo?"',
    "Who was Hannibal, and why is he remembered?",
    "This loop never ends. Why?\n```python\nwhile i < 10:\n    print(i)\n```",
    "Draft a note to tenants saying that the water will be off on Monday morning.",
    "Erkläre kurz, wie ein Impfstoff wirkt.",
    "A jacket costs $80 after a 20% discount. What did it cost before?",
    "Write a SQL query for the five customers who spent most last year.",
    "Make a table of four planets, with their diameters and moons.",
    "What should I cook with lentils, carrots and a lemon?",
    "Pourquoi les feuilles changent-elles de couleur en automne ?",
    "Write an encyclopedia entry about the Danube.",
    "Tools: search(query), send_mail(to, body). Find our refund policy and mail it to support.",
    "Prove that the sum of two odd numbers is even.",
    "Write a shell script that deletes log files older than a week.",
    "I can't concentrate at work lately. Any advice?",
    "请用三句话介绍长城。",
    "Extract the dates and places: We met in Porto on 3 May, and again in Graz on 19 June.",
    "Write a news report on a town's new footbridge.",
    "Implement binary search in C, with comments.",
    "What are the main causes of inflation?",
    "Give the YAML of a service named web that listens on port 8080.",
    "Review a film that you would recommend, naming its director and cast.",
    "Two dice are thrown. How likely is a total of nine?",
    "Traduci in inglese: Domani andiamo al mare con i nonni.",
    "Write a Python class for a queue with a size limit.",
    "Describe the career of a famous footballer, season by season.",
    "What does an indemnity clause in a contract do?",
    "Tell a short fable about a crow and a clock.",
)
# About one section of a long document.
READING_TASKS = (
    "Summarise section {key}.",
    "List the names and numbers in section {key}.",
    "Quote the most important lines of section {key}.",
    "What is section {key} about? Explain it simply.",
)
# Openings of ordinary prose, with the names, dates and figures that a model's unprompted text is short of.
ARTICLE_LEADS = (
    "The Battle of Lepanto was fought on 7 October 1571, when",
    "LONDON (AP) - Officials said on Tuesday that",
    "Nina Simone (born Eunice Waymon; February 21, 1933) was an American",
    "The rain had not stopped for three days, and when she finally",
    "Lake Titicaca lies on the border of Bolivia and Peru. It",
    "Shares of Toyota fell 3.2 percent on Friday after",
    "The album was recorded between March and August 1994 at",
    "Patients were eligible if they were aged 18 to 65 and",
    "In the 1998 season, the Chicago Bulls",
    "We left Lisbon early on Saturday and drove north to",
    "The grey heron (Ardea cinerea) is a",
    "The court held that the defendant, who had",
    "Construction of the cathedral began in 1248 under",
    "The film opened on 12 June 2009 to mixed reviews. Critics",
    "Preheat the oven to 190 C. Meanwhile,",
    "The storm formed off the coast of Africa on September 3 and",
    "After the election of 1906, the Liberal government",
    "I bought this for my father last winter, and",
    "The railway runs for 212 km from",
    "Akbar succeeded his father Humayun in 1556, and",
    '"You should have told me," he said. She',
    "The company was founded in 1987 in",
    "According to the 2011 census, the district had",
    "The novel follows a young doctor who",
)


# It shows the source how to ask about a passage. The place is made up.
READING_EXAMPLE = (
    "Text: The Skarvik lighthouse was built of granite in 1871, after two herring boats were lost on "
    "the reef. Since 1964 it has been run by the coast guard.\n"
    "Q: What material was used for the Skarvik lighthouse?\nA: granite\n"
    "Q: Who operates the lighthouse at Skarvik?\nA: the coast guard\n"
    "Q: In what year did the lighthouse go up?\nA: 1871\n"
    "Q: What kind of vessels sank on the reef at Skarvik?\nA: herring boats\n\nText:\n"
)
# Each asks for a reply that outlasts a window, and that must use its own start.
LONG_PROMPTS = (
    "A farm has 14 cows, 37 hens and 9 goats. A cow eats 11 kg a day, a goat 3 kg and a hen 0.2 kg. Feed "
    "costs $0.35 a kg. Work out, step by step, the cost of a week, a month and a year, and then sum up.",
    "Write a Python module for a library's loans, with classes for books and members, and tests for each.",
    "Write a long story about three named sailors, and end by saying what became of each.",
    "Plan a week in Japan day by day, with costs, and finish with a table of the whole trip.",
)
